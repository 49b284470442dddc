"""The interface that every reward implements, and a helper that runs reward functions in a subprocess."""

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
from padless.envs.run_context import excerpt
from padless.images.store import ImageStore
from padless.worker.client import CallFailed, Worker
from padless.worker.protocol import CallArguments, Parameters

POLL_SECONDS = 0.1  # how often to check, while a function runs, whether the run is stopping

ShouldStop = Callable[[], bool]  # returns True once the run has been asked to stop


class ScoringAborted(BaseException):
    """Raised by a reward that gives up scoring because the run is stopping."""


@dataclass(frozen=True)
class AnnotatedScore:
    """A score, with the other values that its reward function wants logged."""

    score: float | None
    extra: dict[str, Any]
    failed: bool = False  # the reward applies but could not be computed, so the sum of rewards is unknown too


class Reward(Protocol):
    """One reward: a built-in one, a reward model, the environment's, or a user's function."""

    def check(self, example: Example) -> None:
        """Raise a `UserError` if completions of this example cannot be scored."""

    def __call__(
        self, completions: list[Completion], stop: ShouldStop, steps_done: int = 0
    ) -> Sequence[float | AnnotatedScore | None]:
        """Return a score for each completion, or None where the reward does not apply.

        May raise `ScoringAborted` once `stop()` is true.
        """


def describe_completion(completion: Completion) -> str:
    """Identify a completion in an error message, by its example and excerpts of its text."""
    prompt, text = excerpt(completion.example.prompt), excerpt(completion.text)
    return f"example {completion.example.index} (prompt {prompt}, completion {text})"


class WorkerFunctions:
    """The functions of one Python file, which is imported and called in a subprocess.

    If the run has an environment, the functions run in its subprocess, `env_worker`, so that they can read
    the environment objects. Otherwise they get their own subprocess, which is restarted if it has ended.
    """

    def __init__(
        self,
        path: Path,
        gpu: int | None = None,
        env_worker: Worker | None = None,
        images: ImageStore | None = None,
    ) -> None:
        self.path = path
        self._gpu, self._images = gpu, images
        self._env_worker = env_worker
        self.signatures = self._load()

    def call(
        self,
        name: str,
        calls: list[CallArguments],
        timeout: float | None,
        stop: ShouldStop,
        concurrency: int = 1,
    ) -> list[dict[str, Any]]:
        """Call the function `name` once for each of `calls`, and wait. The first failure raises `CallFailed`.

        Returns a dict for each call, with its `result` and what it passed to `log_extra` and `log_metric`.
        """
        if stop():
            raise ScoringAborted
        if self._worker.has_ended and not self._env_worker:
            self._load()
        rng_states = _export_rng_states(per_rank=bool(self._env_worker))
        request = ("call_function", self.path, name, calls, concurrency, rng_states)
        futures = self._worker.submit(request, name, timeout, len(calls))
        try:
            while True:
                done, waiting = wait(futures, POLL_SECONDS, FIRST_EXCEPTION)
                for index, future in enumerate(futures):
                    if future in done and isinstance(error := future.exception(), CallFailed):
                        error.index = index
                        raise error
                if not waiting:
                    return [future.result() for future in futures]
                if stop():
                    raise ScoringAborted
        except BaseException as error:
            if not self._env_worker:  # an environment's worker must close its instances first
                # After a timeout or a stop request the function is still running, so the subprocess must be
                # killed.
                self._worker.close(kill=type(error) is not CallFailed)
            raise

    def close(self) -> None:
        if not self._env_worker:
            self._worker.close()

    def _load(self) -> dict[str, Parameters]:
        self._worker = self._env_worker or Worker(self._gpu, self._images)
        if not self._env_worker:
            weakref.finalize(self, self._worker.close)
        return self._worker.load("load_functions", self.path)


def _export_rng_states(per_rank: bool) -> dict[str, Any]:
    """Return the RNG states of `random`, NumPy and torch as built-in types, to send to the subprocess.

    The trainer's states are equal on all ranks, so an environment in that subprocess would generate the same
    problems on every rank. `per_rank` avoids that by returning fresh states seeded with the rank.
    """
    generators: tuple[Any, ...] = random, np.random, torch.default_generator
    if per_rank:
        seed = (torch.initial_seed() + int(os.environ.get("RANK", 0))) % 2**32
        generators = random.Random(seed), np.random.RandomState(seed), torch.Generator().manual_seed(seed)
    python_rng, numpy_rng, torch_rng = generators
    algorithm, key, *rest = numpy_rng.get_state()
    return {
        "random": python_rng.getstate(),
        "numpy.random": (algorithm, np.asarray(key).tolist(), *rest),
        "torch": (torch_rng.initial_seed(), torch_rng.get_state().numpy().tobytes()),
    }
