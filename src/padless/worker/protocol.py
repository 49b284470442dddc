"""The messages that the trainer and the worker exchange.

A request is `(call_id, name of a WorkerServer method, *arguments)`. A request that makes several calls gives
them consecutive ids from `call_id` on. For each call the worker sends `(event, call_id, content)`: first the
event `started`, and then one of `returned`, `failed` and `stopped`.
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

ORPHAN_SECONDS = 5  # how long the worker may take to close environment instances after the trainer is killed
MAX_ERROR_CHARACTERS = 2000

Parameters = list[tuple[str, Any, bool]]  # a function's parameters as (name, inspect kind, is required)
CallKind = Literal["reset", "step", "tool", "get_reward", "close"]  # "reset" first constructs the instance


class CallArguments(NamedTuple):
    """The arguments for one call of a user's function."""

    arguments: dict[str, Any]
    positional: list[str]  # names of the arguments to pass by position, in order
    instance_thread: int | None = None  # run a synchronous function on the thread of this instance handle

    def apply(self, function: Any) -> Any:
        keywords = {name: value for name, value in self.arguments.items() if name not in self.positional}
        return function(*[self.arguments[name] for name in self.positional], **keywords)


@dataclass(frozen=True)
class InstanceHandle:
    """A placeholder argument, which the worker replaces with the live environment instance."""

    handle: int


@dataclass(frozen=True)
class ForeignObject:
    """The `repr` of a returned object whose class the trainer may be unable to import."""

    text: str

    def __repr__(self) -> str:
        return self.text


class OverlongText(str):
    """The beginning of a text that exceeded the length limit. It is logged, but never shown to the model."""


class ListText(str):
    """The text of a list that a tool returned, with the list attached.

    The model reads the text. A TRL-style reward function gets the list, as it would in TRL.
    """

    pickled: bytes


class InstanceSettings(NamedTuple):
    """How the worker runs environment instances."""

    main_thread: bool  # run all synchronous methods on the main thread
    max_characters: float  # the longest text that may be shown to the model


class ErrorInfo(NamedTuple):
    """A picklable description of why a call failed."""

    reason: str  # the exception's type and message, and the line in the user's file
    trace: str = ""
    message: str = ""  # the exception's message alone, which the model sees when a tool fails
    seconds: float = 0.0  # how long the call ran


class ToolSpec(NamedTuple):
    """The signature and docstring of a tool, from which the trainer builds its JSON schema."""

    name: str
    doc: str | None
    parameters: Parameters
    hints: bytes  # pickled type hints, with stand-ins for types that the user's file defines


class EnvInterface(NamedTuple):
    """The class and the tools that an environment file defines."""

    class_name: str | None  # None if the file has only a list of tools
    reset_parameters: Parameters
    has_get_reward: bool
    tools: list[ToolSpec]


class FailureReported(Exception):
    """Unwinds a call whose exception has already been sent to the trainer."""


class CallReporter:
    """Sends the events of calls to the trainer. Any thread of the worker may use it."""

    def __init__(self, channel: Connection) -> None:
        self._channel = channel
        self._lock = threading.Lock()
        self._pid = os.getpid()
        self.user_files: list[str] = []  # error messages cite line numbers in these files only

    def send(self, event: str, call_id: int, content: Any = None) -> None:
        with self._lock, suppress(ConnectionError):
            self._channel.send((event, call_id, content))

    def describe_error(self, error: BaseException) -> ErrorInfo:
        if os.getpid() != self._pid:
            raise error  # this is a child process that user code forked, and it is exiting
        error_type, message = type(error).__name__, ""
        with suppress(Exception):  # the exception's `__str__` is user code too
            message = str(error)
        trace = "".join(map(_shorten, traceback.format_exception(error)))
        reason = f"{error_type}: {_shorten(message)}{self._locate(error)}"
        return ErrorInfo(reason, trace, message or error_type)

    @contextmanager
    def report_failure(self, call_id: int) -> Iterator[None]:
        """Send any exception in the block to the trainer, and raise `FailureReported` in its place."""
        try:
            yield
        except GeneratorExit:
            raise  # the process is exiting while this coroutine is unfinished
        except BaseException as error:
            # `message` can be huge, and the trainer reads it only for tools, which do not come through here.
            self.send("failed", call_id, self.describe_error(error)._replace(message=""))
            raise FailureReported from None

    def _locate(self, error: BaseException) -> str:
        """Return a suffix such as ` (line 12)`, for the innermost frame that is in a user's file."""
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in self.user_files
        ]
        if not frames:
            return ""
        outermost, innermost = frames[0], frames[-1]
        location = f"line {innermost.lineno}"
        if innermost.filename != outermost.filename:
            location += f" of {Path(innermost.filename).name}"
        if outermost.name == "__init__":
            location += ", in __init__"
        return f" ({location})"


def _shorten(text: str) -> str:
    """Cut the middle out of a long text. An exception may quote a whole web page or file."""
    half = MAX_ERROR_CHARACTERS // 2
    return text if len(text) <= MAX_ERROR_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
