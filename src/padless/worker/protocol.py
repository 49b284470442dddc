"""What passes between the trainer and the worker.

A request is `(number, method of Server, *arguments)`. Its calls are numbered from `number` on. The worker
sends `(event, call's number, content)` as each has `started`, and then `returned`, `failed` or `stopped`.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

ORPHAN_SECONDS = 5  # that the worker has to close the environment's instances, if the trainer is killed

Parameters = list[tuple[str, Any, bool]]  # name, kind, required
Role = Literal["reset", "step", "tool", "get_reward", "close"]  # of a call; `reset` makes the instance first


class Call(NamedTuple):
    arguments: dict[str, Any]
    positional: list[str]  # the names of those that go by position
    beside: int | None = None  # the instance on whose thread a plain function is to run

    def on(self, function: Any) -> Any:
        named = {name: value for name, value in self.arguments.items() if name not in self.positional}
        return function(*[self.arguments[name] for name in self.positional], **named)


@dataclass(frozen=True)
class Handle:
    """An argument in whose place the worker puts that instance of the environment."""

    number: int


@dataclass(frozen=True)
class Foreign:
    """Stands for an object of a type that the trainer may not have."""

    text: str

    def __repr__(self) -> str:
        return self.text


class TooLong(str):
    """The start of a text that is over the limit, for the log. The model is not shown it."""


class ListText(str):
    """A list that a tool returned, as the model reads it. A reward in TRL's form gets the list itself."""

    pickled: bytes


class InstanceSettings(NamedTuple):
    main_thread: bool  # runs all plain methods
    max_characters: float  # of a text for the model


class Failure(NamedTuple):
    reason: str  # the exception's type and message, and the line of the user's file
    trace: str = ""
    message: str = ""  # the exception's alone
    seconds: float = 0.0


class Tool(NamedTuple):
    name: str
    doc: str | None
    parameters: Parameters
    hints: bytes  # pickled, with stand-ins for the file's own types


class Contract(NamedTuple):
    """What an environment's file offers."""

    class_name: str | None
    reset: Parameters
    has_get_reward: bool
    tools: list[Tool]
