"""What passes between the trainer and the worker.

A request is `(number, method of Server, *arguments)`. Its calls are numbered from `number` on. The worker
sends `(event, call's number, content)` as each has `started`, and then `returned`, `failed` or `stopped`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

Parameters = list[tuple[str, Any, bool]]  # name, kind, required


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
