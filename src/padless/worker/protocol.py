"""What passes between the trainer and the worker.

A request is `(number, method of Server, *arguments)`. Its calls are numbered from `number` on. The worker
sends `(event, call's number, content)` as each has `started`, and then `returned`, `failed` or `stopped`.
"""

import os
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal, NamedTuple

ORPHAN_SECONDS = 5  # that the worker has to close the environment's instances, if the trainer is killed

Parameters = list[tuple[str, Any, bool]]  # name, kind, required
CallKind = Literal[
    "reset", "step", "tool", "get_reward", "close"
]  # of a call; `reset` makes the instance first


class CallArguments(NamedTuple):
    arguments: dict[str, Any]
    positional: list[str]  # the names of those that go by position
    beside: int | None = None  # the instance on whose thread a plain function is to run

    def on(self, function: Any) -> Any:
        named = {name: value for name, value in self.arguments.items() if name not in self.positional}
        return function(*[self.arguments[name] for name in self.positional], **named)


@dataclass(frozen=True)
class InstanceHandle:
    """An argument in whose place the worker puts that instance of the environment."""

    number: int


@dataclass(frozen=True)
class ForeignObject:
    """Stands for an object of a type that the trainer may not have."""

    text: str

    def __repr__(self) -> str:
        return self.text


class OverlongText(str):
    """The start of a text that is over the limit, for the log. The model is not shown it."""


class ListText(str):
    """A list that a tool returned, as the model reads it. A reward in TRL's form gets the list itself."""

    pickled: bytes


class InstanceSettings(NamedTuple):
    main_thread: bool  # runs all plain methods
    max_characters: float  # of a text for the model


class ErrorInfo(NamedTuple):
    reason: str  # the exception's type and message, and the line of the user's file
    trace: str = ""
    message: str = ""  # the exception's alone
    seconds: float = 0.0


class ToolSpec(NamedTuple):
    name: str
    doc: str | None
    parameters: Parameters
    hints: bytes  # pickled, with stand-ins for the file's own types


class EnvInterface(NamedTuple):
    """What an environment's file offers."""

    class_name: str | None
    reset: Parameters
    has_get_reward: bool
    tools: list[ToolSpec]


# MERGED: Telling the trainer how calls go, from any thread.

MAX_ERROR_CHARACTERS = 2000


class FailureReported(Exception):
    """The trainer has been told why."""


class CallReporter:
    def __init__(self, channel: Connection) -> None:
        self._channel, self._lock, self._pid = channel, threading.Lock(), os.getpid()
        self.files: list[str] = []  # the user's, whose lines are named

    def send(self, event: str, number: int, content: Any = None) -> None:
        with self._lock, suppress(ConnectionError):
            self._channel.send((event, number, content))

    def failure(self, error: BaseException) -> ErrorInfo:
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
        trace = "".join(map(_shorten, traceback.format_exception(error)))
        return ErrorInfo(f"{kind}: {_shorten(message)}{place}", trace, message or kind)

    @contextmanager
    def failures(self, number: int) -> Iterator[None]:
        try:
            yield
        except GeneratorExit:
            raise  # the process is ending, with this coroutine unfinished
        except BaseException as error:
            self.send("failed", number, self.failure(error)._replace(message=""))  # only a tool's is read
            raise FailureReported from None


def _shorten(text: str) -> str:
    """An exception may quote a whole page or file."""
    half = MAX_ERROR_CHARACTERS // 2
    return text if len(text) <= MAX_ERROR_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
