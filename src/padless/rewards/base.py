"""What every reward offers."""

import os
import random
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from padless.batch import Completion, Example
from padless.envs.context import excerpt
from padless.worker.client import CallFailed, Worker
from padless.worker.protocol import CallArguments, Parameters

ShouldStop = Callable[[], bool]


class ScoringAborted(BaseException):
    """The run is ending."""


@dataclass(frozen=True)
class AnnotatedScore:
    """A score, with whatever else its function wants logged."""

    score: float | None
    extra: dict[str, Any]


class Reward(Protocol):
    def check(self, example: Example) -> None:
        """Raise a `UserError` if this row cannot be scored."""

    def __call__(
        self, completions: list[Completion], stop: ShouldStop, steps_done: int = 0
    ) -> Sequence[float | AnnotatedScore | None]:
        """A score for each completion, or None where the reward does not apply. May raise `ScoringAborted`."""


def describe_completion(completion: Completion) -> str:
    example = completion.example
    return (
        f"example {example.index} (prompt {excerpt(example.prompt)}, completion {excerpt(completion.text)})"
    )


# MERGED: Calling a file's functions in the worker, and waiting for them.

POLL_SECONDS = 0.1


class WorkerFunctions:
    """They run in `host`, the environment's worker, or in one of their own that starts again if it ends."""

    def __init__(self, path: Path, gpu: int | None = None, host: Worker | None = None) -> None:
        self.path, self._gpu, self._host = path, gpu, host
        self.signatures = self._load()

    def call(
        self,
        name: str,
        calls: list[CallArguments],
        timeout: float | None,
        stop: ShouldStop,
        concurrency: int = 1,
    ) -> list[dict[str, Any]]:
        """Each call's `result`, and what it gave to `log_extra` and `log_metric`."""
        if stop():
            raise ScoringAborted
        if self._worker.has_ended and not self._host:
            self._load()
        request = ("call", self.path, name, calls, concurrency, _random_states(of_rank=bool(self._host)))
        futures = self._worker.submit(request, name, timeout, len(calls))
        try:
            while True:
                done, waiting = wait(futures, POLL_SECONDS, FIRST_EXCEPTION)
                for number, future in enumerate(futures):
                    if future in done and isinstance(error := future.exception(), CallFailed):
                        raise error.of_call(number)
                if not waiting:
                    return [future.result() for future in futures]
                if stop():
                    raise ScoringAborted
        except BaseException as error:
            # Unless the function raised, it is still busy, and would not leave by itself.
            if not self._host:  # which has instances to close first
                self._worker.close(kill=type(error) is not CallFailed)
            raise

    def close(self) -> None:
        if not self._host:
            self._worker.close()

    def _load(self) -> dict[str, Parameters]:
        self._worker = self._host or Worker(self._gpu)
        if not self._host:
            weakref.finalize(self, self._worker.close)
        return self._worker.load("load_functions", self.path)


def _random_states(of_rank: bool) -> dict[str, Any]:
    """In built-in types, since the worker may have imported neither library.

    Environments go on drawing from these. With the trainer's own, every rank would play the same tasks.
    """
    generators: tuple[Any, ...] = random, np.random, torch.default_generator
    if of_rank:
        seed = (torch.initial_seed() + int(os.environ.get("RANK", 0))) % 2**32
        generators = random.Random(seed), np.random.RandomState(seed), torch.Generator().manual_seed(seed)
    of_python, of_numpy, of_torch = generators
    kind, key, *rest = of_numpy.get_state()
    return {
        "random": of_python.getstate(),
        "numpy.random": (kind, np.asarray(key).tolist(), *rest),
        "torch": (of_torch.initial_seed(), of_torch.get_state().numpy().tobytes()),
    }
