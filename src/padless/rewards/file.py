"""Rewards that the user wrote: one completion or a batch a call, plain or async."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from padless.batch import Completion, Example
from padless.config import RewardConfig
from padless.envs.context import RunContext, excerpt, thread_hint
from padless.errors import UserError
from padless.rewards.arguments import ArgumentBuilder, TrlArgumentBuilder, select_argument_builder
from padless.rewards.base import AnnotatedScore, ShouldStop, WorkerFunctions, describe_completion
from padless.worker.client import CallFailed, CallTimedOut, Worker

USUAL_NAMES = ("reward_batch", "reward", "compute_score")  # the first that the file defines is taken


@dataclass(frozen=True)
class FileReward:
    function: str
    arguments: ArgumentBuilder
    file: WorkerFunctions
    config: RewardConfig

    @property
    def label(self) -> str:
        return self.arguments.label

    def check(self, example: Example) -> None:
        self.arguments.check(example)

    def __call__(
        self, completions: list[Completion], stop: ShouldStop, steps_done: int = 0
    ) -> list[AnnotatedScore]:
        batches = [completions] if self.arguments.batched else [[completion] for completion in completions]
        calls, config = [self.arguments.of(batch, steps_done) for batch in batches], self.config
        try:
            outcomes = self.file.call(self.function, calls, config.timeout, stop, config.concurrency)
        except CallTimedOut as error:
            subject = _subject(batches[error.number])
            raise UserError(
                f"{self.label} ran past reward.timeout={config.timeout:g} s on {subject}."
            ) from None
        except CallFailed as error:
            subject = _subject(batches[error.number])
            raise UserError(f"{self.label} failed on {subject}: {error.reason}{self._hint(error)}") from error
        return [score for outcome, batch in zip(outcomes, batches) for score in self._scores(outcome, batch)]

    def _hint(self, error: CallFailed) -> str:
        if not self.arguments.required and error.reason.startswith(("TypeError", "IndexError")):
            return "\nIt names no argument, so all come by keyword. A decorator needs functools.wraps."
        if "string indices" not in error.reason:
            return thread_hint(error.reason) if self.arguments.context.episode_arguments else ""
        if isinstance(self.arguments, TrlArgumentBuilder):
            return "\nAs in TRL, a completion is a list of messages only if its prompt is one."
        return "\nIt is given text. A function that reads messages, as TRL's do, goes in reward.functions."

    def _scores(self, outcome: dict[str, Any], batch: list[Completion]) -> list[AnnotatedScore]:
        results = outcome["result"]
        if not self.arguments.batched:
            results = [results]
        elif isinstance(results, dict) and all(_is_column(values, batch) for values in results.values()):
            results = [dict(zip(results, row)) for row in zip(*results.values())]
        if not _is_column(results, batch):
            raise UserError(
                f"{self.label} must return a list of {len(batch)} scores, not {excerpt(results)}."
            )
        logged = self._logged(outcome, batch)
        return [self._score(*each) for each in zip(results, logged, batch)]

    def _logged(self, outcome: dict[str, Any], batch: list[Completion]) -> list[dict[str, Any]]:
        """What went to TRL's two loggers, for each completion. A metric holds for all of its call's."""
        columns: dict[str, list[Any]] = {}
        metrics: dict[str, list[float]] = {}
        for name, values in outcome["log_extra"]:
            columns.setdefault(name, []).extend(values if isinstance(values, list) else [values])
        for name, value in outcome["log_metric"]:
            if not isinstance(value, int | float):
                raise UserError(f"{self.label} must give log_metric a number, not {excerpt(value)}.")
            metrics.setdefault(name, []).append(value)
        for name, values in columns.items():
            if not _is_column(values, batch):
                raise UserError(f"{self.label} must give log_extra {len(batch)} values of {excerpt(name)}.")
        columns |= {name: [fmean(values)] * len(batch) for name, values in metrics.items()}
        return [{name: values[row] for name, values in columns.items()} for row in range(len(batch))]

    def _score(self, result: Any, logged: dict[str, Any], completion: Completion) -> AnnotatedScore:
        extra = dict(result) if isinstance(result, dict) else {"score": result}
        score = extra.pop("score", math.nan)
        if score is not None and not (isinstance(score, int | float) and math.isfinite(score)):
            raise UserError(
                f"{self.label} returned {excerpt(result)} on {describe_completion(completion)}. Return a finite number, "
                "a dict with one under `score`, or None where the reward does not apply."
            )
        extra = json.loads(json.dumps(logged | extra), parse_constant=lambda _: None)  # JSON has no NaN
        return AnnotatedScore(None if score is None else float(score), extra)


def load_file_rewards(
    config: RewardConfig, gpu: int | None, context: RunContext, host: Worker | None, loaded: dict[Any, Any]
) -> dict[str, FileReward]:
    """By the name of their curve. They share one process, and so the file's state."""
    path = Path(str(config.path)).expanduser().resolve()
    if not path.is_file() or path.suffix != ".py":
        raise UserError(f"reward.path must be a Python file, and there is none at {path}.")
    if (path, host) not in loaded:
        loaded[path, host] = WorkerFunctions(path, gpu, host)
    file = loaded[path, host]
    defined = file.signatures
    found = ", ".join(name for name in defined if not name.startswith("_")) or "none"
    functions = {name: name for name in config.functions} or {
        "file": next((name for name in USUAL_NAMES if name in defined), "")
    }
    rewards = {}
    for part, name in functions.items():
        if name not in defined:
            problem = f"has no function {excerpt(name)}"
            if not config.functions:
                problem = (
                    "must define reward(prompt, completion, **row) or reward_batch(prompts, completions, "
                    "**columns), unless reward.functions=[...] names others"
                )
            raise UserError(f"{config.path} {problem}. Its functions: {found}.")
        label = f"{name}() in {config.path}"
        arguments = select_argument_builder(name, label, defined[name], bool(config.functions), context)
        rewards[part] = FileReward(name, arguments, file, config)
    return rewards


def _is_column(values: Any, batch: list[Completion]) -> bool:
    return isinstance(values, list) and len(values) == len(batch)


def _subject(batch: list[Completion]) -> str:
    if len(batch) == 1:
        return describe_completion(batch[0])
    return f"the batch of examples {excerpt(sorted({completion.example.index for completion in batch}))}"
