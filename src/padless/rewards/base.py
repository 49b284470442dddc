"""What every reward offers, and how its errors point at the data."""

from collections.abc import Callable
from typing import Protocol

from padless.batch import Completion, Example
from padless.errors import UserError
from padless.terminal import printable

Stop = Callable[[], bool]


class Abandoned(BaseException):
    """The run is ending. Not an `Exception`, so that a reward's own `except` lets it pass."""


class Reward(Protocol):
    def check(self, example: Example) -> None:
        """Raise a `UserError` if this row cannot be scored."""

    def __call__(self, completions: list[Completion], stop: Stop) -> list[float | None]:
        """A score for each completion, or None where the reward does not apply. May raise `Abandoned`."""


def excerpt(value: object, limit: int = 80) -> str:
    text = printable(repr(value))
    return text if len(text) <= limit else f"{text[: limit // 2]}...{text[-limit // 2 :]}"


def describe(completion: Completion) -> str:
    example = completion.example
    return (
        f"example {example.index} (prompt {excerpt(example.prompt)}, completion {excerpt(completion.text)})"
    )


def missing_column(reward: str, column: str, example: Example) -> UserError:
    found = printable(", ".join(map(str, example.row))) or "none"
    fix = " Name its column with data.columns.answer=<column>." if column == "answer" else ""
    return UserError(
        f"{reward} needs `{column}`, which example {example.index} lacks. "
        f"Columns besides the prompt: {found}.{fix}"
    )
