"""What every reward offers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from padless.batch import Completion, Example
from padless.worker.context import excerpt

Stop = Callable[[], bool]


class Abandoned(BaseException):
    """The run is ending."""


@dataclass(frozen=True)
class Annotated:
    """A score, with whatever else its function wants logged."""

    score: float | None
    extra: dict[str, Any]


class Reward(Protocol):
    def check(self, example: Example) -> None:
        """Raise a `UserError` if this row cannot be scored."""

    def __call__(
        self, completions: list[Completion], stop: Stop, steps_done: int = 0
    ) -> Sequence[float | Annotated | None]:
        """A score for each completion, or None where the reward does not apply. May raise `Abandoned`."""


def describe(completion: Completion) -> str:
    example = completion.example
    return (
        f"example {example.index} (prompt {excerpt(example.prompt)}, completion {excerpt(completion.text)})"
    )
