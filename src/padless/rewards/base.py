"""What every reward offers, and how its errors point at the data."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil
from types import SimpleNamespace
from typing import Any, Protocol

from padless.batch import Completion, Example, Messages
from padless.errors import UserError
from padless.terminal import printable

Stop = Callable[[], bool]


class Abandoned(BaseException):
    """The run is ending."""


class Chat(Protocol):
    """The policy's tokenizer and chat template."""

    tokenizer: Any

    def render(self, messages: Messages, *, generate: bool = False) -> str: ...

    def decode(self, ids: Any) -> str: ...


@dataclass(frozen=True)
class Context:
    """What rewards know of the job."""

    chat: Chat | None = None
    columns: tuple[str, ...] = ()  # the data's, of which a row may lack some
    steps: int = 0
    steps_an_epoch: int = 1
    prompt_columns: tuple[str, ...] = ()  # the prompt's names in the data, which rows are stored without
    lists_are_text: bool = False  # as in a CSV file

    def trainer_state(self, steps_done: int) -> SimpleNamespace:
        """Under `TrainerState`'s names. That class would have the reward's process import torch."""
        return SimpleNamespace(
            global_step=steps_done,
            max_steps=self.steps,
            epoch=steps_done / self.steps_an_epoch,
            num_train_epochs=ceil(self.steps / self.steps_an_epoch),
            is_world_process_zero=os.environ.get("RANK", "0") == "0",
            is_local_process_zero=os.environ.get("LOCAL_RANK", "0") == "0",
        )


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


def excerpt(value: object, limit: int = 80) -> str:
    text = printable(repr(value))
    return text if len(text) <= limit else f"{text[: limit // 2]}...{text[-limit // 2 :]}"


def describe(completion: Completion) -> str:
    example = completion.example
    return (
        f"example {example.index} (prompt {excerpt(example.prompt)}, completion {excerpt(completion.text)})"
    )


def missing_column(reward: str, column: str, example: Example, own: Sequence[str] = ()) -> UserError:
    found = printable(", ".join(map(str, example.row))) or "none"
    fix = " Name its column with data.columns.answer=<column>." if column == "answer" else ""
    if own and not fix:
        fix = f" Other arguments that it can take: {', '.join(own)}."
    return UserError(
        f"{reward} needs `{column}`, which example {example.index} lacks. "
        f"Columns besides the prompt: {found}.{fix}"
    )
