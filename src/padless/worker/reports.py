"""Telling the trainer how calls go, from any thread."""

import os
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from padless.worker.protocol import Failure

MAX_ERROR_CHARACTERS = 2000


class Reported(Exception):
    """The trainer has been told why."""


class Reports:
    def __init__(self, channel: Connection) -> None:
        self._channel, self._lock, self._pid = channel, threading.Lock(), os.getpid()
        self.files: list[str] = []  # the user's, whose lines are named

    def send(self, event: str, number: int, content: Any = None) -> None:
        with self._lock, suppress(ConnectionError):
            self._channel.send((event, number, content))

    def failure(self, error: BaseException) -> Failure:
        if os.getpid() != self._pid:
            raise error  # a child that users' code forked is on its way out
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in self.files
        ]
        place = ""
        if frames:
            last = frames[-1]
            other = f" of {Path(last.filename).name}" * (last.filename != frames[0].filename)
            place = f" (line {last.lineno}{other}{', in __init__' * (frames[0].name == '__init__')})"
        kind, message = type(error).__name__, ""
        with suppress(Exception):  # its `__str__` is users' code too
            message = str(error)
        trace = "".join(map(_shortened, traceback.format_exception(error)))
        return Failure(f"{kind}: {_shortened(message)}{place}", trace, message or kind)

    @contextmanager
    def failures(self, number: int) -> Iterator[None]:
        try:
            yield
        except GeneratorExit:
            raise  # the process is ending, with this coroutine unfinished
        except BaseException as error:
            self.send("failed", number, self.failure(error)._replace(message=""))  # only a tool's is read
            raise Reported from None


def _shortened(text: str) -> str:
    """An exception may quote a whole page or file."""
    half = MAX_ERROR_CHARACTERS // 2
    return text if len(text) <= MAX_ERROR_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
