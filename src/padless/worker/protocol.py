"""The messages between the trainer and the worker, the subprocess that runs rewards and environments.

A *call* is one run of a user's reward function or environment method. A request is `(call_id, name of a
WorkerServer method, *arguments)`. A request that makes several calls gives them consecutive ids from
`call_id` on. For each call the worker sends `(event, call_id, content)`: first the event `started`, and then
one of `returned`, `failed` and `stopped`. With the event `needs_image` it asks for an image's file.

The trainer never imports users' files, so it could not unpickle an instance of one of their classes. Whatever
user code defines or returns is therefore converted to built-in types of bounded size.
"""

import inspect
import os
import pickle
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal, NamedTuple

from padless.worker.images import MediaPart, pack_media

ORPHAN_SECONDS = 5  # how long the worker may take to close environment instances after the trainer is killed
MAX_ERROR_CHARACTERS = 2000
# The scheme of the default URL of an agent's OpenAI clients. No client can send to it, and errors quote it.
NO_URL = "padless-no-base-url"
EXCERPT_CHARACTERS = 1000  # how much of an overlong text is kept for the log

Parameters = list[tuple[str, Any, bool]]  # a function's parameters as (name, inspect kind, is required)
# "reset" first constructs the instance. "run" is an agent's function, which has no instance.
CallKind = Literal["reset", "step", "tool", "get_reward", "close", "run"]


class CallArguments(NamedTuple):
    """The arguments for one call of a user's function."""

    arguments: dict[str, Any]
    positional: list[str]  # names of the arguments to pass by position, in order
    instance_thread: int | None = None  # run a synchronous function on the thread of this instance handle
    has_images: bool = False  # whether the arguments may hold an `ImageHandle`

    def apply(self, function: Any) -> Any:
        keywords = {name: value for name, value in self.arguments.items() if name not in self.positional}
        return function(*[self.arguments[name] for name in self.positional], **keywords)


NO_ARGUMENTS = CallArguments({}, [])


@dataclass(frozen=True)
class InstanceHandle:
    """The id of an environment object, sent as a reward's argument. The subprocess swaps in the object."""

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
    """A tool's list result as text, with the original list attached.

    The model reads the text. A TRL-style reward function gets the list, as it would in TRL.
    """

    pickled: bytes


class InstanceSettings(NamedTuple):
    """Settings for running the methods of the user's environment class in the subprocess."""

    main_thread: bool  # run all synchronous methods on the main thread
    max_characters: float  # the longest text that may be shown to the model


class ErrorInfo(NamedTuple):
    """A picklable description of why a user's reward function or environment method failed."""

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

    class_name: str | None  # None if the file has only a list of tools, or an agent
    reset_parameters: Parameters  # or those of an agent's `run`
    has_get_reward: bool
    tools: list[ToolSpec]


class FailureReported(Exception):
    """Raised in place of an exception from user code, once that exception has been sent to the trainer."""


class CallReporter:
    """Tells the trainer when a user's reward function or environment method starts, returns or fails.

    It is thread-safe.
    """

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
            # Drop the full error text, which can be huge. Only failed tool calls need it, and
            # `InstanceRunner` reports those itself.
            self.send("failed", call_id, self.describe_error(error)._replace(message=""))
            raise FailureReported from None

    def _locate(self, error: BaseException) -> str:
        """Return a suffix such as ` (line 12)`, for the innermost frame that is in a user's file."""
        stack = traceback.extract_tb(error.__traceback__)
        frames = [frame for frame in stack if frame.filename in self.user_files]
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


def describe_parameters(signature: inspect.Signature) -> Parameters:
    return [(p.name, p.kind, p.default is p.empty) for p in signature.parameters.values()]


def describe_functions(module: Any) -> dict[str, Parameters]:
    """Return the parameters of every callable in the module, by name."""
    functions = {}
    for name, value in list(vars(module).items()):
        with suppress(Exception):  # most values are not callable, and a lazy proxy may raise anything
            functions[name] = describe_parameters(inspect.signature(value))
    return functions


def to_builtin(value: Any, fallback: Callable[[Any], Any] = str) -> Any:
    """Convert a value to dicts, lists, numbers and strings. `fallback` converts any other object."""
    if hasattr(value, "tolist"):  # a NumPy array or a tensor
        value = value.tolist()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {str(key): to_builtin(item, fallback) for key, item in value.items()}
    if isinstance(value, list | tuple | Iterator):
        return [to_builtin(item, fallback) for item in value]
    if hasattr(value, "__float__"):
        with suppress(TypeError):  # a SymPy symbol has the method but no value
            return float(value)
    return fallback(value)


def serialize_result(result: Any, kind: CallKind, max_characters: float) -> Any:
    """Convert the return value of an environment's method or tool for sending to the trainer."""
    if kind == "close":
        return None
    if kind == "tool":
        return _serialize_tool_result(result, max_characters)
    if kind == "reset":
        result = pack_media(result)
    elif kind == "step" and isinstance(result, list | tuple) and result:
        result = [_to_observation(pack_media(result[0])), *result[1:]]
    result = to_builtin(result, _wrap_foreign)
    if kind == "run" and isinstance(result, dict):  # a long value, such as a log, must not cost the score
        return {key: limit_length(value, max_characters) for key, value in result.items()}
    if kind == "step" and isinstance(result, list) and result:
        observation, *rest = result
        rest = [limit_length(value, max_characters) for value in rest]
        return [_limit_observation(observation, max_characters), *rest]
    return limit_length(result, max_characters)


def limit_length(value: Any, max_characters: float) -> Any:
    """Return the value unchanged, or its beginning as `OverlongText` if it exceeds `max_characters`."""
    size = _count_characters(value)
    if size <= max_characters or isinstance(value, OverlongText):
        return value
    return OverlongText(f"{str(value)[:EXCERPT_CHARACTERS]}... [too long for the model: {size:,} characters]")


def _to_observation(value: Any) -> Any:
    """Put an image, or a list of content parts, into a user message. Return any other value unchanged."""
    parts = value if isinstance(value, list) else [value]
    has_image = any(isinstance(part, MediaPart) for part in parts)
    is_text = parts is value and parts and all(isinstance(part, str) or is_text_block(part) for part in parts)
    return [{"role": "user", "content": parts}] if has_image or is_text else value


def _limit_observation(observation: Any, max_characters: float) -> Any:
    """Apply the length limit to an observation. In a list of messages, it covers all contents together."""
    if not (isinstance(observation, list) and all(isinstance(message, dict) for message in observation)):
        return limit_length(observation, max_characters)
    contents = limit_length([message.get("content") for message in observation], max_characters)
    if isinstance(contents, OverlongText):
        return contents
    # Fields besides `content` are only logged, so a long one is truncated and does not end the episode.
    share = max_characters / max(len(observation), 1)
    return [
        {key: value if key == "content" else limit_length(value, share) for key, value in message.items()}
        for message in observation
    ]


def _serialize_tool_result(result: Any, max_characters: float) -> Any:
    """Return what the model reads: `str(result)`, the joined text of content blocks, or texts and images."""
    if (packed := pack_media(result)) is not result:
        parts = packed if isinstance(packed, list) else [packed]
        if not any(isinstance(part, MediaPart) for part in parts):
            raise TypeError('A tool must return its images in one flat list, as in [image, "text"].')
        parts = [part if isinstance(part, MediaPart) or is_text_block(part) else str(part) for part in parts]
        return limit_length(to_builtin(parts, _wrap_foreign), max_characters)
    if not isinstance(result, list):
        return limit_length(to_builtin(str(result), _wrap_foreign), max_characters)
    is_blocks = result and all(map(is_text_block, result))
    text = "".join(block["text"] for block in result) if is_blocks else str(result)
    if len(text) > max_characters:
        return limit_length(text, max_characters)
    list_text = ListText(text)
    try:
        list_text.pickled = pickle.dumps(result)
    except Exception:  # an item that cannot be pickled, such as a `sqlite3.Row`
        list_text.pickled = pickle.dumps(to_builtin(result))
    return list_text


def is_text_block(item: Any) -> bool:
    return isinstance(item, dict) and item.get("type") == "text" and isinstance(item.get("text"), str)


def _count_characters(value: Any) -> int:
    """Count the characters of all strings in a nested value, plus one for each item of a container."""
    if isinstance(value, dict):
        return _count_characters([*value, *value.values()])
    if isinstance(value, list):
        return len(value) + sum(map(_count_characters, value))
    if isinstance(value, ForeignObject):
        return len(value.text)
    return len(value) if isinstance(value, str) else 0


def _wrap_foreign(value: Any) -> Any:
    """Make a value safe to unpickle in the trainer: a plain `str` for any string, else a wrapped `repr`."""
    if isinstance(value, MediaPart):
        return value
    return "".join(value) if isinstance(value, str) else ForeignObject(repr(value))
