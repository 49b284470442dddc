"""`dry_run=true`: the real sampler and plan, on the tokenizer and the model's config alone."""

from functools import cached_property
from itertools import groupby

import numpy as np
import torch
from rich import box
from rich.table import Table
from rich.text import Text

from padless.batch import Batch, Example, Sequence
from padless.config import SamplerConfig
from padless.data import BatchSampler
from padless.errors import UserError
from padless.layout.microbatch import DENSE_LAYOUTS, LAYOUTS
from padless.layout.padding_stats import PaddingStats
from padless.model.limits import why_not_packable
from padless.model.loading import PRECISIONS, compute_dtype
from padless.model.memory_estimate import GIB
from padless.report.layout_picture import LayoutPicture, build_layout_picture
from padless.run.job import Job, build_sampler
from padless.terminal import console, printable

SAMPLERS = ("sequential", "shuffled", "bucketed")
SHOWN_CHARACTERS = 600  # of each stretch of the example


class DryRun:
    def __init__(self, job: Job, ranks: int, device: torch.device) -> None:
        self.job, self.cfg = job, job.cfg
        self.unpackable = why_not_packable(job.model_config)
        self.layouts = DENSE_LAYOUTS if self.unpackable else LAYOUTS
        layout = self.layouts[-1] if self.cfg.padding.name == "auto" else self.cfg.padding.name
        if layout not in self.layouts:
            raise UserError(f"padding={layout} is wrong for this model: {self.unpackable}. Use padding=auto.")
        self.memory, gpu_budget = None, None
        if self.cfg.assume.gpu_gib or device.type == "cuda":
            precision = self.cfg.train.precision
            if self.cfg.assume.gpu_gib:
                memory, precision = int(self.cfg.assume.gpu_gib * GIB), precision.replace("auto", "bf16")
            else:
                memory = torch.cuda.get_device_properties(device).total_memory
            footprint = job.footprint(
                dtype := compute_dtype(precision, device), ranks
            ).keep_gathered_if_possible(memory)
            gpu_budget = footprint.token_budget(memory)
            self.memory = f"{footprint}, of {memory / GIB:,.1f} GiB; computing in {PRECISIONS[dtype]}"
            if footprint.state_bytes > memory:
                self.memory += f"\nThat does not fit. {footprint.advice(memory)}"
        self.planner = job.planner(layout, ranks, gpu_budget)

    def choices(self) -> dict[str, str]:
        cfg, layout = self.cfg, self.planner.layout
        if cfg.padding.name == "auto":
            layout += (
                f" (assumed for auto, {f'as {self.unpackable}' if self.unpackable else 'with no self-check'})"
            )
        facts = {
            "dry run": f"{cfg.model.name_or_path}, no weights loaded",
            "data": "\n".join(
                [f"{len(self.job.data.train):,} examples", *self.job.parts_in_words(), *self.job.data.notes]
            ),
            "sampler": f"{self.job.sampler}, {cfg.train.batch_size} a step, {self.job.steps:,} steps",
            "layout": f"{layout}; microbatches of {self.planner}; {self.planner.ranks} rank(s)",
        }
        if size := cfg.distributed.shard_size:
            facts["layout"] += f" in {self.planner.ranks // size} group(s) of {size}"
        if self.memory:
            facts["memory"] = self.memory
        if self.job.needs.rollouts:
            length = cfg.assume.completion_length or f"1 to {cfg.rollout.max_new_tokens} (evenly spread)"
            facts["assumes"] = (
                f"{cfg.rollout.group_size} completion(s) a prompt of {length} tokens, all different and none "
                "skipped; assume.completion_length sets their length"
            )
        if self.job.max_turns and self.job.needs.rollouts:
            facts["assumes"] += ". No episode is played: these are first turns, without reset's text or tools"
        return facts

    def metrics(self) -> list[dict[str, float]]:
        steps = self._paddings[self.cfg.sampler.name, self.planner.layout]
        return [{"step": number} | padding.metrics() for number, padding in enumerate(steps, 1)]

    def picture(self) -> LayoutPicture:
        return build_layout_picture(self._batch(self.job.sampler, 1), self.planner)

    def show(self) -> None:
        terminal = console()
        terminal.print("", self._lengths(), "", sep="\n")
        for examples in self.job.data.sources.values():
            terminal.print(self._example(examples[0]), "", sep="\n")
        totals = {choice: sum(steps, PaddingStats()) for choice, steps in self._paddings.items()}
        table = Table("sampler", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        table.title, table.title_justify = "Padding ratio, and positions computed", "left"
        for layout in self.layouts:
            table.add_column(layout, justify="right")
        for sampler in SAMPLERS:
            cells = [totals[sampler, layout] for layout in self.layouts]
            table.add_row(sampler, *(f"{c.metrics()['padding/ratio']:.1%} {c.computed:>9,}" for c in cells))
        terminal.print(table)

        # A sampler changes which examples share a step, so it has to win by more than a rounding error.
        least = min(total.computed for total in totals.values())
        own = self.cfg.sampler.name
        best = min(totals, key=lambda c: (totals[c].computed > 1.01 * least, c[0] != own, totals[c].computed))
        saved = 1 - totals[best].computed / max(1, totals[own, "global"].computed)
        terminal.print(
            f"\nBest: sampler={best[0]} padding={best[1]}, {saved:.0%} fewer positions than {own} and global."
        )
        chosen = totals[own, self.planner.layout]
        terminal.print(
            f"This run: {chosen.computed:,} positions computed and {chosen.repeated:,} run forward twice, "
            f"for {chosen.distinct:,} distinct tokens. That is {chosen.work_per_token:.2f}x the least work."
        )

    @cached_property
    def _paddings(self) -> dict[tuple[str, str], list[PaddingStats]]:
        """Each step's figures, for each sampler and layout."""
        paddings: dict[tuple[str, str], list[PaddingStats]] = {
            (s, layout): [] for s in SAMPLERS for layout in self.layouts
        }
        for name in SAMPLERS:
            own = self.cfg.sampler
            settings = own if name == own.name else SamplerConfig(name, own.seed)
            sampler = build_sampler(settings, self.job.parts, self.job.data, self.cfg.train.batch_size)
            for step in range(1, self.job.steps + 1):
                batch = self._batch(sampler, step)
                updates = [batch.select(rows) for rows in self.job.updates(batch, step)]
                for layout in self.layouts:
                    planner = self.planner.with_layout(layout)
                    paddings[name, layout].append(
                        sum(
                            (
                                PaddingStats.from_plan(planner.plan(u), bool(self.job.routers))
                                for u in updates
                            ),
                            PaddingStats(),
                        )
                    )
        return paddings

    def _batch(self, sampler: BatchSampler, step: int) -> Batch:
        examples = [self.job.data.train[index] for index in sampler.batch(step - 1)]
        if self.job.needs.rollouts:
            return Batch.of(map(self._imagined_group, examples))
        return Batch.of_examples(examples, paired=self.job.needs.paired)

    def _imagined_group(self, example: Example) -> list[Sequence]:
        rollout, prompt = self.cfg.rollout, example.sequences[0].tokens
        rng = np.random.default_rng([self.cfg.seed, example.index, *example.source.encode()])
        lengths = rng.integers(1, rollout.max_new_tokens, rollout.group_size, endpoint=True)
        return [
            Sequence(
                np.append(prompt, np.full(self.cfg.assume.completion_length or n, -1 - i, np.int32)),
                len(prompt),
            )
            for i, n in enumerate(lengths)
        ]

    def _lengths(self) -> Text:
        train = self.job.data.train
        names = {"pairs": "Lengths of the longer side", "prompts": "Prompt lengths"}
        what = names.get(self.job.needs.kind, "Lengths")
        marks = np.percentile(train.lengths, [0, 50, 90, 99, 100], method="nearest")
        lines = ["{}: shortest {:,}, median {:,}, 90% {:,}, 99% {:,}, longest {:,}".format(what, *marks)]
        width = (marks[-1] - marks[0]) // 8 + 1
        counts = np.bincount((train.lengths - marks[0]) // width)
        for start, count in zip(marks[0] + width * np.arange(len(counts)), counts):
            bar = "#" * int(np.ceil(40 * count / counts.max()))
            lines.append(f"{start:>7,} to {start + width - 1:<7,} {bar} {count:,}")
        dropped = train.dropped_lengths
        longest = f", of up to {dropped.max():,} tokens" if len(dropped) else ""
        lines.append(f"max_length ({self.job.room:,} tokens) drops {len(dropped):,} rows{longest}.")
        return Text("\n".join(lines))

    def _example(self, example: Example) -> Text:
        sequence, first = (
            example.sequences[0],
            "The first example" + f" of {example.source}" * bool(example.source),
        )
        supervised = np.arange(len(sequence.tokens)) >= sequence.prompt_length
        if sequence.loss_mask is not None:
            supervised[sequence.prompt_length :] = sequence.loss_mask
        text = Text(f"{first}, with its supervised tokens in [[ ]]:\n")
        if not self.job.needs.can_generate:
            supervised = supervised[1:]  # the response only marks the place, and is not shown
            text = Text(f"{first}, with the token whose state is scored in [[ ]]:\n")
        for marked, run in groupby(zip(supervised, sequence.tokens.tolist()), key=lambda pair: pair[0]):
            piece = self.job.chat.decode([token for _, token in run])
            if len(piece) > SHOWN_CHARACTERS:
                piece = f"{piece[: SHOWN_CHARACTERS // 2]} ... {piece[-SHOWN_CHARACTERS // 2 :]}"
            text.append(
                printable(f"[[{piece}]]" if marked else piece), style="bold green" if marked else "dim"
            )
        if self.job.needs.rollouts:
            text.append("[[the completion]]", style="bold green")
        return text
