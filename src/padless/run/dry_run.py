"""`dry_run=true`: splits every step into microbatches as training would, and reports padding and memory."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any
from unittest.mock import Mock

import numpy as np
import torch
from rich import box
from rich.table import Table
from rich.text import Text

from padless.batch import Batch, Example, Sequence
from padless.config import SamplerConfig, TeacherConfig
from padless.data.loader import build_sampler
from padless.data.samplers import BatchSampler
from padless.errors import UserError, first_line
from padless.layout.microbatch import DENSE_LAYOUTS, LAYOUTS
from padless.layout.padding_stats import PaddingStats
from padless.layout.plan import Planner
from padless.logging.files import METRICS
from padless.logging.logger import Logger
from padless.model.limits import why_not_packable
from padless.model.loading import PRECISIONS, compute_dtype
from padless.model.memory_estimate import GIB
from padless.parallel.ranks import Ranks
from padless.report.layout_picture import build_layout_picture
from padless.run.job import Job
from padless.run.memory import RecipeModels
from padless.run.run import Run
from padless.run.state import TrainState
from padless.run.summary import describe_sampler, describe_sources
from padless.terminal import console, printable

SAMPLERS = ("sequential", "shuffled", "bucketed")
MAX_SHOWN_CHARACTERS = 600  # of each supervised or unsupervised span of the example that is printed

StepStats = dict[tuple[str, str], list[PaddingStats]]  # each step's padding, by sampler and layout


def dry_run(job: Job, ranks: Ranks, logger: Logger, train: Callable[[Run], None] | None = None) -> None:
    """Print and log how many tokens the run would compute with each sampler and padding layout.

    No weights are loaded. `train` is the function of a user's recipe, whose models are then counted too.
    """
    if not logger.folder:  # only the main rank has one
        return
    cfg, world_size = job.cfg, job.cfg.assume.ranks or ranks.size
    why_unpackable = why_not_packable(job.model_config)
    layouts = DENSE_LAYOUTS if why_unpackable else LAYOUTS
    layout = layouts[-1] if cfg.padding.name == "auto" else cfg.padding.name
    if layout not in layouts:
        raise UserError(f"padding={layout} is wrong for this model: {why_unpackable}. Use padding=auto.")
    models = RecipeModels(job)
    models.validate()
    gpu_budget, memory_text = _estimate_gpu_memory(models, world_size, ranks.device, train)
    planner = job.build_planner(layout, world_size, gpu_budget)

    picture = build_layout_picture(_build_batch(job, job.sampler, step=1), planner)
    logger.open(None, recipe=logger.info.recipe, config=logger.info.config, layout=layout, picture=picture)
    logger.print_summary(_summarise(job, planner, memory_text))

    stats = _plan_all_steps(job, planner, layouts)
    lines = [{"step": n} | step.metrics() for n, step in enumerate(stats[cfg.sampler.name, layout], 1)]
    logger.folder.append(METRICS, lines)
    if logger.wandb:
        for line in lines:
            logger.wandb.log(line, [])

    terminal = console()
    terminal.print("", _format_lengths(job), "", sep="\n")
    for examples in job.data.sources.values():
        terminal.print(_format_example(job, examples[0]), "", sep="\n")
    _print_comparison(stats, layouts, cfg.sampler.name, layout)


def _estimate_gpu_memory(
    models: RecipeModels, world_size: int, device: torch.device, train: Callable[[Run], None] | None
) -> tuple[int | None, str | None]:
    """Return the default `microbatch.max_tokens`, and a line of text on the GPU memory that the run needs.

    Both assume a GPU with `assume.gpu_gib` GiB if that is set, or else the real GPU. With neither, both are
    None.
    """
    job = models.job
    precision = job.cfg.train.precision
    if job.cfg.assume.gpu_gib:
        memory, precision = int(job.cfg.assume.gpu_gib * GIB), precision.replace("auto", "bf16")
    elif device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        return None, None
    dtype = compute_dtype(precision, device)
    failure = _record_models(models, train) if train else None
    estimate = models.count_in(job.estimate_memory(dtype, world_size)).keep_gathered_if_possible(memory)
    text = f"{estimate}, of {memory / GIB:,.1f} GiB; computing in {PRECISIONS[dtype]}"
    if estimate.state_bytes > memory:
        text += f"\nThat does not fit. {estimate.advice(memory)}"
    if failure:
        text += f"\nThat may lack some of the recipe's models, as it cannot start without weights: {failure}"
    return estimate.token_budget(memory), text


class _ReachedLoop(BaseException):
    """Ends a recipe when it calls `run.steps()`."""


def _record_models(models: RecipeModels, train: Callable[[Run], None]) -> str | None:
    """Run a recipe up to its loop, with mocks for its models, and record in `models` which it asks for.

    Return the error that stopped it earlier, if one did.
    """
    job = models.job

    def reference(moves: bool = False) -> Mock:
        models.references += 1
        models.moving_references += moves
        return Mock()

    def teacher(cfg: TeacherConfig) -> Mock:
        if cfg.source not in job.cfg.teachers.values():
            models.teachers.append(cfg.source)
        return Mock()

    def set_optimizer(learner: Mock, optimizer: Any, **settings: Any) -> None:
        models.set_optimizer(learner.role, optimizer, **settings)

    recorder = Mock(policy=Mock(role="policy"), moving={}, teacher=teacher, set_optimizer=set_optimizer)
    recorder.reference, recorder.moving_reference = reference, partial(reference, moves=True)
    recorder.critic = lambda lr: Mock(role=models.add_critic(lr))
    # A dry run is on the main rank alone, so its `ranks` is a mock too.
    run = Run(job, Mock(), Mock(), recorder, Mock(), TrainState(), Mock(side_effect=_ReachedLoop), {})
    try:
        with suppress(_ReachedLoop):
            train(run)
    except Exception as error:
        return first_line(error)
    return None


def _summarise(job: Job, planner: Planner, memory_text: str | None) -> dict[str, str]:
    cfg, layout = job.cfg, planner.layout
    if cfg.padding.name == "auto":
        reason = why_not_packable(job.model_config)
        layout += f" (assumed for auto, as {reason})" if reason else " (assumed for auto, with no self-check)"
    rows = {
        "dry run": f"{cfg.model.name_or_path}, no weights loaded",
        "data": "\n".join([f"{len(job.data.train):,} examples", *describe_sources(job), *job.data.notes]),
        "sampler": describe_sampler(job, job.num_steps),
        "layout": f"{layout}; microbatches of {planner}; {planner.ranks} rank(s)",
    }
    if shard_size := cfg.distributed.shard_size:
        rows["layout"] += f" in {planner.ranks // shard_size} group(s) of {shard_size}"
    if memory_text:
        rows["memory"] = memory_text
    if job.spec.has_rollouts:
        length = cfg.assume.completion_length or f"1 to {cfg.rollout.max_new_tokens} (evenly spread)"
        rows["assumes"] = (
            f"{cfg.rollout.group_size} completion(s) of {length} tokens per prompt, all different and none "
            "skipped; assume.completion_length sets their length"
        )
        if job.max_turns:
            rows["assumes"] += ". No episode is run: each is taken as one reply to the dataset's prompt alone"
    return rows


def _plan_all_steps(job: Job, planner: Planner, layouts: tuple[str, ...]) -> StepStats:
    stats: StepStats = {(sampler, layout): [] for sampler in SAMPLERS for layout in layouts}
    for name in SAMPLERS:
        sampler_cfg = job.cfg.sampler
        if name != sampler_cfg.name:
            sampler_cfg = SamplerConfig(name, sampler_cfg.seed)
        sampler = build_sampler(sampler_cfg, job.data_sources, job.data, job.cfg.train.batch_size)
        for step in range(1, job.num_steps + 1):
            batch = _build_batch(job, sampler, step)
            updates = [batch.select(rows) for rows in job.split_into_updates(batch, step)]
            for layout in layouts:
                plans = map(planner.with_layout(layout).plan, updates)
                update_stats = [PaddingStats.from_plan(plan, bool(job.routers)) for plan in plans]
                stats[name, layout].append(sum(update_stats, PaddingStats()))
    return stats


def _build_batch(job: Job, sampler: BatchSampler, step: int) -> Batch:
    examples = [job.data.train[index] for index in sampler.batch(step - 1)]
    if job.spec.has_rollouts:
        return Batch.of(_invent_completions(job, example) for example in examples)
    return Batch.of_examples(examples, paired=job.spec.paired)


def _invent_completions(job: Job, example: Example) -> list[Sequence]:
    """Return a group of sequences with the example's prompt, and placeholder completions that all differ."""
    cfg, prompt = job.cfg, example.sequences[0].tokens
    rng = np.random.default_rng([cfg.seed, example.index, *example.source.encode()])
    lengths = rng.integers(1, cfg.rollout.max_new_tokens, cfg.rollout.group_size, endpoint=True)
    sequences = []
    for index, length in enumerate(lengths):
        completion = np.full(cfg.assume.completion_length or length, len(job.chat.tokenizer) + index)
        sequences.append(Sequence(np.append(prompt, completion), len(prompt)))
    return sequences


def _print_comparison(stats: StepStats, layouts: tuple[str, ...], run_sampler: str, run_layout: str) -> None:
    """Print the padding under each sampler and padding layout, the best pair, and this run's totals."""
    totals = {choice: sum(steps, PaddingStats()) for choice, steps in stats.items()}
    table = Table("sampler", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    table.title, table.title_justify = "Padding ratio, and positions computed", "left"
    for layout in layouts:
        table.add_column(layout, justify="right")
    for sampler in SAMPLERS:
        cells = [totals[sampler, layout] for layout in layouts]
        table.add_row(sampler, *(f"{c.metrics()['padding/ratio']:.1%} {c.computed:>9,}" for c in cells))
    terminal = console()
    terminal.print(table)

    # Changing the sampler changes which examples share a step, so advise it only if it saves over 1%.
    fewest = min(total.computed for total in totals.values())
    near_best = [choice for choice, total in totals.items() if total.computed <= 1.01 * fewest]
    candidates = [choice for choice in near_best if choice[0] == run_sampler] or near_best
    best = min(candidates, key=lambda choice: totals[choice].computed)
    saving = 1 - totals[best].computed / max(1, totals[run_sampler, "global"].computed)
    terminal.print(
        f"\nBest: sampler={best[0]} padding={best[1]}, {saving:.0%} fewer positions than "
        f"sampler={run_sampler} padding=global."
    )
    chosen = totals[run_sampler, run_layout]
    terminal.print(
        f"This run: {chosen.computed:,} positions computed and {chosen.repeated:,} run forward twice, "
        f"for {chosen.distinct:,} distinct tokens. That is {chosen.work_per_token:.2f}x the least work."
    )


def _format_lengths(job: Job) -> Text:
    """Return percentiles and a histogram of the training examples' lengths."""
    train = job.data.train
    title = {"pairs": "Lengths of the longer side", "prompts": "Prompt lengths"}.get(job.spec.kind, "Lengths")
    shortest, median, p90, p99, longest = np.percentile(train.lengths, [0, 50, 90, 99, 100], method="nearest")
    lines = [
        f"{title}: shortest {shortest:,}, median {median:,}, 90% {p90:,}, 99% {p99:,}, longest {longest:,}"
    ]
    bin_width = (longest - shortest) // 8 + 1
    counts = np.bincount((train.lengths - shortest) // bin_width)
    for start, count in zip(shortest + bin_width * np.arange(len(counts)), counts):
        bar = "#" * int(np.ceil(40 * count / counts.max()))
        lines.append(f"{start:>7,} to {start + bin_width - 1:<7,} {bar} {count:,}")
    dropped = train.dropped_lengths
    up_to = f", of up to {dropped.max():,} tokens" if len(dropped) else ""
    lines.append(f"max_length ({job.train_max_length:,} tokens) drops {len(dropped):,} rows{up_to}.")
    return Text("\n".join(lines))


def _format_example(job: Job, example: Example) -> Text:
    """Return an example as the model sees it, with the tokens that the loss is taken on in [[ ]]."""
    sequence = example.sequences[0]
    is_marked = np.arange(len(sequence.tokens)) >= sequence.prompt_length
    if sequence.loss_mask is not None:
        is_marked[sequence.prompt_length :] = sequence.loss_mask
    title = f"The first example of {example.source}" if example.source else "The first example"
    if job.spec.can_generate:
        text = Text(f"{title}, with its supervised tokens in [[ ]]:\n")
    else:
        is_marked = is_marked[1:]  # a reward model's "response" is a placeholder after the scored token
        text = Text(f"{title}, with the token whose state is scored in [[ ]]:\n")

    for marked, span in groupby(zip(is_marked, sequence.tokens.tolist()), key=lambda pair: pair[0]):
        runs = (list(run) for _, run in groupby((token for _, token in span), key=lambda token: token < 0))
        piece = "".join(
            f"({len(run):,} image tokens)" if run[0] < 0 else job.chat.decode(run) for run in runs
        )
        if len(piece) > MAX_SHOWN_CHARACTERS:
            piece = f"{piece[: MAX_SHOWN_CHARACTERS // 2]} ... {piece[-MAX_SHOWN_CHARACTERS // 2 :]}"
        text.append(printable(f"[[{piece}]]" if marked else piece), style="bold green" if marked else "dim")
    if job.spec.has_rollouts:
        text.append("[[the completion]]", style="bold green")
    return text
