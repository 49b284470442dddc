"""The trainer's end of `worker.py`: starting it, calling it under a time limit, and ending it."""

import codecs
import math
import os
import random
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch

from padless.errors import UserError
from padless.rewards.base import Abandoned, Stop
from padless.terminal import printable

POLL_SECONDS = 0.1
EXIT_SECONDS = 3  # for the file's own clean-up

Call = tuple[dict[str, Any], list[str]]  # the arguments, and the names of those that go by position
Parameters = list[tuple[str, Any, bool]]  # name, kind, required


class CallFailed(Exception):
    def __init__(self, number: int, reason: str, trace: str = "") -> None:
        super().__init__(trace or reason)
        self.number, self.reason = number, printable(reason)


class Overdue(CallFailed):
    """The time is up."""


class Worker:
    """A Python file, imported in a process of its own. A call after `close` or a failure starts another."""

    def __init__(self, path: Path, gpu: int | None = None) -> None:
        self.path, self.gpu = path, gpu
        self.signatures = self._start()

    def call(
        self, name: str, calls: list[Call], timeout: float | None, stop: Stop, concurrency: int = 1
    ) -> list[dict[str, Any]]:
        """Each call's `result`, and what it gave to `log_extra` and `log_metric`."""
        if stop():
            raise Abandoned
        if not self.close.alive:
            self._start()
        with self._ending_on_failure():
            with suppress(ConnectionError):  # `_results` will say how it died
                self._channel.send((name, calls, concurrency, _random_states()))
            return self._results(len(calls), timeout, stop)

    def _start(self) -> dict[str, Parameters]:
        self._channel, theirs = Pipe()
        lifeline, self._lifeline = Pipe(duplex=False)  # the system closes it however this process ends
        with theirs, lifeline:
            ends = [theirs.fileno(), lifeline.fileno()]
            self._process = subprocess.Popen(
                [sys.executable, "-uP", Path(__file__).with_name("worker.py"), self.path, *map(str, ends)],
                pass_fds=ends,
                start_new_session=True,  # Ctrl-C is the trainer's to act on
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=os.environ | {"PYTHONIOENCODING": "utf-8:backslashreplace"},
            )
        relays = [
            threading.Thread(target=_relay, args=[getattr(self._process, name), name], daemon=True)
            for name in ("stdout", "stderr")
        ]
        for relay in relays:
            relay.start()
        self.close = weakref.finalize(self, _end, self._process, self._channel, self._lifeline, relays)
        try:
            with self._ending_on_failure():
                self._channel.send((sys.path, self.gpu))
                return self._results(1, None, lambda: False)[0]
        except CallFailed as error:
            raise UserError(f"Cannot import {self.path}: {error.reason}") from error

    def _results(self, count: int, timeout: float | None, stop: Stop) -> list[Any]:
        results: dict[int, Any] = {}
        deadlines: dict[int, float] = {}  # of the calls in flight, the oldest first
        while len(results) < count:
            oldest = next(iter(deadlines), 0)
            if stop():
                raise Abandoned
            left = deadlines.get(oldest, math.inf) - time.monotonic()
            if not self._channel.poll(max(0, min(left, POLL_SECONDS))):
                if left <= 0:
                    raise Overdue(oldest, "out of time")
                continue
            try:
                event, number, content = self._channel.recv()
            except (EOFError, OSError):
                raise CallFailed(oldest, f"its process ended with status {self._process.wait()}") from None
            if event == "started":
                deadlines[number] = time.monotonic() + (timeout or math.inf)
            elif event == "returned":
                results[number] = content
                deadlines.pop(number, None)
            else:
                raise CallFailed(number, *content)
        return [results[number] for number in range(count)]

    @contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if type(error) is not CallFailed:
                self._lifeline.close()  # it is still busy, so it would not leave by itself
            self.close()
            raise


def _end(
    process: subprocess.Popen[bytes],
    channel: Connection,
    lifeline: Connection,
    relays: list[threading.Thread],
) -> None:
    channel.close()
    with lifeline, suppress(subprocess.TimeoutExpired):
        process.wait(EXIT_SECONDS)
    process.wait()
    for relay in set(relays) - {threading.current_thread()}:  # the collector runs on any thread
        relay.join(EXIT_SECONDS)


def _relay(pipe: Any, stream: str) -> None:
    """Through this process's own streams, so that prints land above the progress bar."""
    with pipe:
        for text in codecs.iterdecode(iter(pipe.read1, b""), "utf-8", "replace"):
            with suppress(OSError, ValueError):  # the pipe must be drained even if nobody is reading
                getattr(sys, stream).write(text)


def _random_states() -> dict[str, Any]:
    """In built-in types, since the worker may have imported neither library."""
    kind, key, *rest = np.random.get_state()
    return {
        "random": random.getstate(),
        "numpy.random": (kind, np.asarray(key).tolist(), *rest),
        "torch": (torch.initial_seed(), torch.get_rng_state().numpy().tobytes()),
    }
