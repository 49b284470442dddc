"""What rewards and environments know of the job, and how their errors point at the data."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from types import SimpleNamespace
from typing import Any, Protocol

from padless.batch import Example, Messages
from padless.errors import UserError
from padless.terminal import printable


class Chat(Protocol):
    """The policy's tokenizer and chat template."""

    tokenizer: Any

    def render(self, messages: Messages, *, generate: bool = False) -> str: ...

    def decode(self, ids: Any) -> str: ...


@dataclass(frozen=True)
class RunContext:
    chat: Chat | None = None
    columns: tuple[str, ...] = ()  # the data's, of which a row may lack some
    steps: int = 0
    steps_an_epoch: int = 1
    prompt_columns: tuple[str, ...] = ()  # the prompt's names in the data, which rows are stored without
    lists_are_text: bool = False  # and so are numbers, as in a CSV file
    episode_arguments: tuple[str, ...] = ()  # what else a reward can take, under an environment
    max_length: int | None = None  # the most tokens that an episode may have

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


def excerpt(value: object, limit: int = 80) -> str:
    text = printable(repr(value))
    return text if len(text) <= limit else f"{text[: limit // 2]}...{text[-limit // 2 :]}"


def missing_column_error(label: str, column: str, example: Example, own: Sequence[str] = ()) -> UserError:
    found = printable(", ".join(map(str, example.row))) or "none"
    fix = " Name its column with data.columns.answer=<column>." if column == "answer" else ""
    if own and not fix:
        fix = f" Other arguments that it can take: {', '.join(own)}."
    return UserError(
        f"{label} needs `{column}`, which example {example.index} lacks. "
        f"Columns besides the prompt: {found}.{fix}"
    )


def thread_hint(reason: str) -> str:
    """For errors such as sqlite's, `signal`'s and asyncio's, under an environment."""
    hint = (
        "\nEach episode has a thread. Set env.main_thread=true to run all plain functions on the main one, "
        "or env.concurrency=1 to also play one episode at a time."
    )
    return hint * bool(re.search(r"(same|main|different|loop in) thread|threaded", reason))
