"""`padless generate`: samples and scores a dataset batch by batch, and appends the samples to a file."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from padless.batch import EARLY_ENDS, Example
from padless.config import GenerateConfig, Resume, RunConfig
from padless.config.keys import resume_policy
from padless.data.examples import ConcatExamples
from padless.data.generated import build_generated_row
from padless.data.rows import Row
from padless.errors import UserError
from padless.logging.logger import Logger
from padless.model.identity import describe_difference
from padless.parallel.ranks import Ranks, Stopped
from padless.rollout import Rollout
from padless.rollout.scoring import merge_sources
from padless.run.invocation import Invocation, ResumePoint
from padless.run.job import Job, prepare_job
from padless.run.memory import release_freed_pages
from padless.run.models import Models
from padless.run.output_file import OutputFile, OutputProgress
from padless.run.output_images import OutputImages
from padless.run.resume import find_code_changes, find_config_changes, identify_run
from padless.run.rl_checks import require_room_to_reason
from padless.run.rollouts import RolloutManager
from padless.run.spec import RecipeSpec
from padless.run.summary import startup_metadata, summarise_run
from padless.terminal import show_progress

T = TypeVar("T")
ChooseFn = Callable[[list[Row]], list[Row]]

# The default batch, for each rank. The local engine runs half empty only while a batch's last replies end, so
# a batch is several times what it decodes at once. A kill loses one batch.
CPU_SAMPLES = 512
MIN_SAMPLES, MAX_SAMPLES = 1024, 4096
MAX_TOKENS = 2**22  # a batch of longer replies has fewer samples, because all ranks hold it in host memory

ANSWER_REWARDS = {"f1", "exact", "math"}  # their 0 means a wrong answer; other rewards have no known scale
# Why a sample cannot be chosen. A row without a line is counted under the last reason that a sample reached.
TOO_LONG = "the environment's prompt is too long (data.max_length)"
FAILED = "the agent or the environment failed in every sample"
CUT_OFF = "no sample is finished: all are empty or cut off (rollout.max_new_tokens)"
UNGRADED = "the reward graded no finished sample"
WRONG = "no finished sample has a reward above 0 (min_reward=0 keeps them)"
BELOW_MINIMUM = "no finished sample reaches min_reward"
NOT_CHOSEN = "the recipe chose no sample"
REASONS = (TOO_LONG, FAILED, CUT_OFF, UNGRADED, WRONG, BELOW_MINIMUM, NOT_CHOSEN)


class OutputComplete(Exception):
    """An earlier command has finished the output file, so there is no need to load the model."""


class SampleWriter:
    """Does for `padless generate` what `TrainingLoop` does for training. All ranks call every method."""

    def __init__(self, cfg: GenerateConfig, invocation: Invocation, ranks: Ranks, logger: Logger) -> None:
        self._cfg, self._invocation, self._ranks, self._logger = cfg, invocation, ranks, logger
        self._file = OutputFile(Path(str(cfg.output)))
        self._earlier = OutputProgress()
        self._identity: dict[str, Any] = {}
        self._episodes_ended = 0  # on this rank

    @contextmanager
    def open(self) -> Iterator["SampleWriter"]:
        """Lock the output file for the `with` block. Raise if it holds anything but an earlier attempt."""
        try:
            self._earlier = self._on_main(self._file.open)
            yield self
        finally:
            self._file.close()

    def prepare_job(self, pinned_cfg: RunConfig, spec: RecipeSpec) -> Job:
        """Tokenise the prompts, and return a `Job` whose evaluation samples as `cfg.rollout` says."""
        cfg, rollout = pinned_cfg, self._cfg.rollout
        samples = CPU_SAMPLES
        if cfg.engine.is_remote or self._ranks.device.type != "cpu":
            samples = min(max(MAX_TOKENS // rollout.max_new_tokens, MIN_SAMPLES), MAX_SAMPLES)
        batch_size = cfg.train.batch_size or max(samples // rollout.group_size, 1) * self._ranks.size
        cfg = replace(
            cfg,
            train=replace(cfg.train, max_steps=0, batch_size=batch_size),
            rollout=replace(rollout, temperature=rollout.temperature or 1.0),  # log-probs need one above 0
            eval=replace(cfg.eval, samples=rollout.group_size, top_k=rollout.top_k, top_p=rollout.top_p),
        )
        job = prepare_job(cfg, spec)
        if not len(job.data.train):
            raise UserError("All rows are held out, and those get no samples. Give the rows as data.path.")
        return job

    def check_earlier_attempt(self, job: Job) -> None:
        """Raise if the file was begun with another model, data, code or settings, or is complete."""
        self._identity = identify_run(self._cfg, job, self._invocation) | {"tokenizer": job.chat.digest}
        if not self._earlier.rows:
            return
        earlier, num_rows = self._earlier, len(self._select_rows(job))
        # Another max_rows keeps the first rows in place, but in a mix it moves those of later datasets.
        has_same_start = len(job.data.sources) == 1 and earlier.rows <= num_rows
        old = dict(earlier.identity)
        if job.loader.has_fingerprint(old["fingerprint"]):  # a stream is read as far as max_rows needs
            old["fingerprint"] = job.data.fingerprint
        problems = _find_changes(self._cfg, self._invocation, old, self._identity, has_same_start)
        if problems:
            advice = "Repeat the earlier command, choose another output, or delete the file to start again."
            if self._invocation.sweep:
                advice = "Give each job of a sweep its own file, as in 'output=seed_${seed}.jsonl'."
            raise UserError(
                f"{self._file.path} was written with other settings: {'; '.join(problems)}. {advice}"
            )
        if earlier.rows == num_rows:
            self._on_main(self._file.drop_unsaved_lines)  # of a killed command with a higher max_rows
            self._logger.console.say("An earlier command has done all the work.")
            self._print_counts(job, earlier.counts)
            raise OutputComplete

    def generate(self, models: Models, rollouts: RolloutManager, choose: ChooseFn) -> None:
        """Generate for the remaining rows, and write the samples that `choose` returns for each."""
        job, logger, ranks, first = rollouts.job, self._logger, self._ranks, self._earlier.rows
        rows = self._select_rows(job)
        for entry in rollouts.rewards_and_envs.values():
            if self._cfg.selects and not entry.rewards.weights:
                raise UserError(
                    f"keep=best and min_reward need a reward, and {entry.source.env.path} gives none. Choose "
                    "one with reward=, or give its class a get_reward()."
                )
        logger.open(None, recipe=logger.info.recipe, config=logger.info.config, **startup_metadata(models))
        summary = summarise_run(job, models, rollouts, num_steps=None)
        del summary["layout"]  # of training's microbatches
        summary["output"] = (
            f"{self._file.path}, for {len(rows):,} rows, {job.cfg.train.batch_size:,} at a time"
        )
        logger.print_summary(summary | ({"resumed": f"after {first:,} rows"} if first else {}))
        self._on_main(self._file.drop_unsaved_lines)

        done, status = first, partial(self._describe_progress, len(rows), time.monotonic())
        try:
            with self._invocation.stop_on_signals(ranks), show_progress("Generating", status):
                for examples, rollout in self._sample_batches(rollouts, rows):
                    if not done and "rollout.max_new_tokens" in self._invocation.unset_keys:
                        require_room_to_reason(rollout, job.chat, job.max_new_tokens, ranks)
                    samples = merge_sources(rollout, rollouts.score(rollout, steps_done=0)).samples
                    # A default batch is as large as many steps of training, so one shows a broken tool.
                    rollouts.check_tools(not self._cfg.train.batch_size or len(examples) == len(rows))
                    self._on_main(partial(self._save, rollouts, examples, rollout, samples, choose))
                    done += len(examples)
                    release_freed_pages()  # or each batch's KV cache would fragment the heap on a CPU
        except (Stopped, UserError):
            if done:
                logger.console.say(f"{done:,} of {len(rows):,} rows are done. The same command goes on.")
            raise

        counts = self._file.progress.counts
        if ranks.is_main:
            logger.write({"step": 0} | _summarise_counts(counts))
            self._print_counts(job, counts)

    def _select_rows(self, job: Job) -> ConcatExamples:
        return ConcatExamples(
            [data.select(np.arange(len(data))[: self._cfg.max_rows]) for data in job.data.sources.values()]
        )

    def _sample_batches(
        self, rollouts: RolloutManager, rows: ConcatExamples
    ) -> Iterator[tuple[list[Example], Rollout]]:
        """Yield each batch with its episodes. The next batch starts first, so vLLM never runs empty."""
        cfg, size = self._cfg, rollouts.cfg.train.batch_size
        generator = replace(rollouts.eval_generator, on_episode_end=self._count_episode)
        waiting = None
        for start in chain(range(self._earlier.rows, len(rows), size), [None]):
            current, waiting = waiting, None
            if start is not None:
                examples = [rows[index] for index in range(start, min(start + size, len(rows)))]
                waiting = examples, generator.start(examples, (cfg.seed,), None, cfg.rollout.temperature)
            if current:
                yield current[0], current[1]()

    def _count_episode(self) -> None:
        self._episodes_ended += 1

    def _save(
        self,
        rollouts: RolloutManager,
        examples: list[Example],
        rollout: Rollout,
        samples: list[Row],
        choose: ChooseFn,
    ) -> None:
        """Append a batch's chosen samples to the file, and count the others. Only the main rank calls it."""
        job, lines, counts = rollouts.job, [], self._file.progress.counts.copy()
        remaining, images = iter(samples), OutputImages(self._file.path, job.chat.images)
        for example, group in zip(examples, rollout.groups):
            entry, dataset = rollouts.rewards_and_envs[example.source], job.data.sources[example.source]
            candidates, reasons = [], []
            for number, (episode, sample) in enumerate(zip(group, remaining)):
                counts.update(episodes=1, failed=episode.end == "failed")
                if episode.is_void:
                    reasons.append(FAILED if episode.end == "failed" else TOO_LONG)
                    continue
                sample = sample | {"sample": number}
                row = build_generated_row(sample, episode, example, dataset, entry.source.data, job.chat)
                counts.update(samples=1, tokens=len(episode.logprobs), cut_off=episode.end in EARLY_ENDS)
                if row["reward"] is not None:
                    counts.update(graded=1, reward=row["reward"])
                elif entry.rewards.weights:
                    counts.update(ungraded=1)
                if reason := self._why_left_out(row, entry.rewards.weights):
                    reasons.append(reason)
                else:
                    candidates.append(images.with_paths(row))
            chosen = choose(candidates) if candidates else []
            if not chosen:
                counts[NOT_CHOSEN if candidates else max(reasons, key=REASONS.index)] += 1
            elif self._cfg.selects:
                rewards = [row["reward"] for row in chosen]
                counts.update(kept_reward=sum(rewards), not_positive=sum(reward <= 0 for reward in rewards))
            lines += [self._hide_secrets(row, entry.source.data.system_prompt) for row in chosen]
        counts.update(lines=len(lines), rows=len(examples))
        images.save(lines)  # first, so that no line names a missing file
        self._file.append(lines, identity=self._identity, counts=counts, rows=counts["rows"])

    def _why_left_out(self, row: Row, reward_weights: dict[str, float]) -> str | None:
        """Return why a sample is unfit to be taught, if the reward decides which samples are written."""
        reward, minimum = row["reward"], self._cfg.min_reward
        if not self._cfg.selects:
            return None
        if row["end"] in EARLY_ENDS or (row["turns"] == 1 and not row["completion"].strip()):
            return CUT_OFF
        if reward is None:
            return UNGRADED
        if minimum is not None:
            return BELOW_MINIMUM if reward < minimum else None
        grades_answers = all(name in ANSWER_REWARDS and x > 0 for name, x in reward_weights.items() if x)
        return WRONG if grades_answers and reward <= 0 else None

    def _hide_secrets(self, row: Row, system_prompt: str | None) -> Row:
        """Redact environment variables. A setting that has one is left out, so SFT can be given it again."""
        redact = self._logger.redact
        if redact(system_prompt) != system_prompt and row["messages"][0]["content"] == system_prompt:
            row["messages"] = row["messages"][1:]
        if kwargs := row.get("chat_template_kwargs"):
            row["chat_template_kwargs"] = {key: x for key, x in kwargs.items() if redact(x) == x}
        if "chat_template" in row:
            row["chat_template"] = self._invocation.config["data"]["chat_template"]  # as it was typed
        return redact(row)

    def _describe_progress(self, num_rows: int, started: float) -> tuple[float, str]:
        """Return the fraction that is done, and the progress bar's text. It runs on the bar's thread."""
        first, saved = self._earlier.rows, self._file.progress
        # Only this rank's episodes are known within a batch, so assume that the others keep pace.
        sampled = first + self._episodes_ended * self._ranks.size / self._cfg.rollout.group_size
        done = min(max(sampled, saved.rows), num_rows)
        items = [f"{saved.rows:,} of {num_rows:,} rows saved"]
        metrics = _summarise_counts(saved.counts)
        if "reward/mean" in metrics:
            items.append(f"reward {metrics['reward/mean']:.3f}")
        for name, words in {"cut_off": "cut off", "unscored": "ungraded", "failed": "failed"}.items():
            if share := metrics.get(f"rollout/{name}"):
                items.append(f"{share:.0%} {words}")
        if saved.rows > first:  # before a whole batch has ended, the estimate is far too high
            seconds = (time.monotonic() - started) * (num_rows - done) / (done - first)
            items.append(f"{timedelta(seconds=round(seconds))} left")
        return done / num_rows, ", ".join(items)

    def _print_counts(self, job: Job, counts: Counter[str]) -> None:
        """Print what was sampled and written, and every reason for which a row has no line."""
        say, metrics = self._logger.console.say, _summarise_counts(counts)
        samples, tokens, rows = (_count(counts[f"{noun}s"], noun) for noun in ("sample", "token", "row"))
        items = [f"{samples} of {tokens} for {rows}"]
        items.append(f"{counts['cut_off']:,} cut off")
        if counts["ungraded"]:
            items.append(f"{counts['ungraded']:,} ungraded")
        if counts["graded"]:
            items.append(f"mean reward {metrics['reward/mean']:.3f}")
        say(f"Generated {', '.join(items)}.")

        if counts["failed"]:
            say(f"Left out {_count(counts['failed'], 'episode')} in which the agent or environment failed.")
        left_out = Counter[str]()
        for dataset in job.data.sources.values():
            left_out.update({f" {reason}": count for reason, count, _ in dataset.metadata["dropped"]})
        left_out.update({f": {reason}": counts[reason] for reason in REASONS})
        for reason, count in (+left_out).items():
            say(f"Left out {_count(count, 'row')}{reason}.")
        if (count := counts["not_positive"]) and self._cfg.min_reward is None:
            say(f"{count:,} kept samples have a reward of 0 or less. To leave them out, set min_reward.")
        lines, mean = counts["lines"], ""
        if self._cfg.selects and lines:
            mean = f" with a mean reward of {counts['kept_reward'] / lines:.3f}"
        say(f"Wrote {_count(lines, 'sample')}{mean} to {self._file.path}")

    def _on_main(self, work: Callable[[], T]) -> T:
        """Do `work` on the main rank, and give its result or its `UserError` to all ranks."""
        outcome: Any = None
        if self._ranks.is_main:
            try:
                outcome = work()
            except UserError as error:
                outcome = error
        outcome = self._ranks.gather(outcome)[0]
        if isinstance(outcome, UserError):
            raise outcome
        return outcome


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _summarise_counts(counts: Counter[str]) -> dict[str, float]:
    """Return the metrics of all samples so far, under the names that training logs them by."""
    fractions = {
        "reward/mean": ("reward", "graded"),
        "rollout/length": ("tokens", "samples"),
        "rollout/cut_off": ("cut_off", "samples"),
        "rollout/unscored": ("ungraded", "samples"),
    }
    if counts["failed"]:
        fractions["rollout/failed"] = "failed", "episodes"
    return {name: counts[total] / counts[n] for name, (total, n) in fractions.items() if counts[n]}


def _find_changes(
    cfg: GenerateConfig,
    invocation: Invocation,
    old: dict[str, Any],
    new: dict[str, Any],
    has_same_start: bool,
) -> list[str]:
    """Describe each difference between two commands that would change the samples or their rewards.

    `has_same_start` says that the rows that are done come first under the new `max_rows` too.
    """
    changes = find_config_changes(cfg, replace(invocation, origin=ResumePoint(None, old)))
    if has_same_start:
        changes.pop("max_rows", None)
    allowed, problems = {Resume.FREE, Resume.SAME_FILES}, []
    if all(old[digest] == new[digest] for digest in ("fingerprint", "tokenizer")):
        allowed.add(Resume.SAME_DATA)
    else:
        problems.append("the rows, the tokenizer or the chat template differ")
    # A training run may change these when it resumes, but they decide which tokens are drawn.
    fixed = {"engine.name", "train.precision"}
    if any(source.env.active for source in cfg.data_sources.values()):
        fixed.add("data.max_length")
    problems += [
        change
        for key, change in changes.items()
        if key in fixed or resume_policy(type(cfg), key) not in allowed
    ]
    if difference := describe_difference(old["sources"]["model"], new["sources"]["model"]):
        problems.append(difference)
    if not cfg.checkpoint.accept_new_code:
        code_changes = find_code_changes(cfg, invocation.script, old["sources"], new["sources"], None)
        problems += [f"{change} (checkpoint.accept_new_code=true allows that)" for change in code_changes]
    return problems
