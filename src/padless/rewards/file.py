"""`reward=file`: loads a user's reward functions, calls them in a subprocess, and validates their scores."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from padless.batch import Completion, Example
from padless.config import RewardConfig
from padless.envs.run_context import RunContext, excerpt
from padless.errors import UserError
from padless.rewards.arguments import ArgumentBuilder, TrlArgumentBuilder, select_argument_builder
from padless.rewards.base import AnnotatedScore, ShouldStop, WorkerFunctions, describe_completion
from padless.worker.client import CallFailed, CallTimedOut, Worker
from padless.worker.protocol import NO_URL

# Without `reward.functions`, the first of these that the file defines is the reward.
DEFAULT_FUNCTIONS = ("reward_batch", "reward", "compute_score")


@dataclass(frozen=True)
class FileReward:
    """One reward function in a user's file. It may score one completion or a batch, and may be async."""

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
        config = self.config
        batches = [completions] if self.arguments.batched else [[completion] for completion in completions]
        calls = [self.arguments.build(batch, steps_done) for batch in batches]
        try:
            outputs = self.file.call(self.function, calls, config.timeout, stop, config.concurrency)
        except CallTimedOut as error:
            raise UserError(
                f"{self.label} ran past {config.key('timeout')}={config.timeout:g} s on "
                f"{_describe_batch(batches[error.index])}. Raise that limit, or set it to null."
            ) from None
        except CallFailed as error:
            subject = _describe_batch(batches[error.index])
            raise UserError(f"{self.label} failed on {subject}: {error.reason}{self._hint(error)}") from error
        return [
            score for output, batch in zip(outputs, batches) for score in self._parse_output(output, batch)
        ]

    def _hint(self, error: CallFailed) -> str:
        """Return advice to append to the error, if its text points to a common mistake."""
        if not self.arguments.parameters and error.reason.startswith(("TypeError", "IndexError")):
            return (
                "\nThe function's signature names no parameters, so all arguments are passed by keyword. "
                "If it is decorated, use functools.wraps in the decorator."
            )
        if NO_URL in error.info.trace:
            return (
                "\nA client without base_url is blocked if the agent's file creates it on import. "
                "Give it a base_url, or create it inside the reward function."
            )
        if "string indices" in error.reason:  # as from `completion[0]["content"]`
            if isinstance(self.arguments, TrlArgumentBuilder):
                return "\nAs in TRL, a completion is a list of messages only if its prompt is one."
            return (
                "\nThe function is given each completion as text. To get lists of messages, as in TRL, "
                f"take `completions` and list the function in {self.config.key('functions')}."
            )
        context = self.arguments.context
        return context.thread_hint(error.reason) if context.episode_arguments else ""

    def _parse_output(self, output: dict[str, Any], batch: list[Completion]) -> list[AnnotatedScore]:
        """Turn the output of one call into a score for each completion of its batch."""
        results = output["result"]
        if not self.arguments.batched:
            results = [results]
        elif isinstance(results, dict) and all(_fits_batch(values, batch) for values in results.values()):
            results = [dict(zip(results, row)) for row in zip(*results.values())]  # from a dict of lists
        if not _fits_batch(results, batch):
            raise UserError(
                f"{self.label} must return a list of {len(batch)} scores, one for each completion, "
                f"not {excerpt(results)}."
            )
        logged = self._parse_logged(output, batch)
        return [self._parse_score(*row) for row in zip(results, logged, batch)]

    def _parse_logged(self, output: dict[str, Any], batch: list[Completion]) -> list[dict[str, Any]]:
        """Return, for each completion, the values that the function passed to `log_extra` and `log_metric`.

        `log_metric` values are not per completion, so each completion gets the mean of the call's values.
        """
        columns: dict[str, list[Any]] = {}
        metrics: dict[str, list[float]] = {}
        for name, values in output["log_extra"]:
            columns.setdefault(name, []).extend(values if isinstance(values, list) else [values])
        for name, value in output["log_metric"]:
            if not isinstance(value, int | float):
                raise UserError(f"{self.label} must give log_metric a number, not {excerpt(value)}.")
            metrics.setdefault(name, []).append(value)
        for name, values in columns.items():
            if not _fits_batch(values, batch):
                raise UserError(
                    f"{self.label} must give log_extra {len(batch)} values of {excerpt(name)}, "
                    f"one for each completion, not {len(values)}."
                )
        columns |= {name: [fmean(values)] * len(batch) for name, values in metrics.items()}
        return [{name: values[row] for name, values in columns.items()} for row in range(len(batch))]

    def _parse_score(self, result: Any, logged: dict[str, Any], completion: Completion) -> AnnotatedScore:
        extra = dict(result) if isinstance(result, dict) else {"score": result}
        score = extra.pop("score", math.nan)
        if score is not None and not (isinstance(score, int | float) and math.isfinite(score)):
            raise UserError(
                f"{self.label} returned {excerpt(result)} on {describe_completion(completion)}. "
                "Return a finite number, a dict with such a number under `score`, or None where the reward "
                "does not apply."
            )
        extra = json.loads(json.dumps(logged | extra), parse_constant=lambda _: None)  # JSON has no NaN
        return AnnotatedScore(None if score is None else float(score), extra)


def load_file_rewards(
    config: RewardConfig,
    gpu: int | None,
    context: RunContext,
    env_worker: Worker | None,
    cache: dict[Any, Any],
) -> dict[str, FileReward]:
    """Load the reward functions of `reward.path`, keyed by the name under which each is logged.

    Calls that pass the same `cache` dict import the file only once, and so share its module-level state.
    """
    path = Path(str(config.path)).expanduser().resolve()
    if not path.is_file() or path.suffix != ".py":
        raise UserError(f"{config.key('path')} must be a Python file, and there is none at {path}.")
    if (path, env_worker) not in cache:
        cache[path, env_worker] = WorkerFunctions(path, gpu, env_worker, context.images.store)
    file = cache[path, env_worker]

    def load(function: str) -> FileReward:
        arguments = select_argument_builder(function, file.signatures[function], config, context)
        return FileReward(function, arguments, file, config)

    available = ", ".join(name for name in file.signatures if not name.startswith("_")) or "none"
    if not config.functions:
        for function in DEFAULT_FUNCTIONS:
            if function in file.signatures:
                return {"file": load(function)}
        raise UserError(
            f"{config.path} must define reward(prompt, completion, **row) or "
            f"reward_batch(prompts, completions, **columns), unless {config.key('functions')}=[...] names "
            f"other functions. Its functions: {available}."
        )
    for function in config.functions:
        if function not in file.signatures:
            raise UserError(
                f"{config.key('functions')}: {config.path} has no function {excerpt(function)}. "
                f"Its functions: {available}."
            )
    return {function: load(function) for function in config.functions}


def _fits_batch(values: Any, batch: list[Completion]) -> bool:
    """Return whether `values` is a list with one item for each completion."""
    return isinstance(values, list) and len(values) == len(batch)


def _describe_batch(batch: list[Completion]) -> str:
    if len(batch) == 1:
        return describe_completion(batch[0])
    return f"the batch of examples {excerpt(sorted({completion.example.index for completion in batch}))}"
