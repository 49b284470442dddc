"""Calling a file's functions in the worker, and waiting for them."""

import random
import weakref
from concurrent.futures import FIRST_EXCEPTION, wait
from pathlib import Path
from typing import Any

import numpy as np
import torch

from padless.rewards.base import Abandoned, Stop
from padless.worker.client import CallFailed, Worker
from padless.worker.protocol import Call, Parameters

POLL_SECONDS = 0.1


class Functions:
    """They run in `host`, the environment's worker, or in one of their own that starts again if it ends."""

    def __init__(self, path: Path, gpu: int | None = None, host: Worker | None = None) -> None:
        self.path, self._gpu, self._host = path, gpu, host
        self.signatures = self._load()

    def call(
        self, name: str, calls: list[Call], timeout: float | None, stop: Stop, concurrency: int = 1
    ) -> list[dict[str, Any]]:
        """Each call's `result`, and what it gave to `log_extra` and `log_metric`."""
        if stop():
            raise Abandoned
        if self._worker.has_ended and not self._host:
            self._load()
        request = ("call", self.path, name, calls, concurrency, _random_states())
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
                    raise Abandoned
        except BaseException as error:
            # Unless the function raised, it is still busy, and would not leave by itself.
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


def _random_states() -> dict[str, Any]:
    """In built-in types, since the worker may have imported neither library."""
    kind, key, *rest = np.random.get_state()
    return {
        "random": random.getstate(),
        "numpy.random": (kind, np.asarray(key).tolist(), *rest),
        "torch": (torch.initial_seed(), torch.get_rng_state().numpy().tobytes()),
    }
