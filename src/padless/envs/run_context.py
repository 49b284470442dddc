"""`RunContext`: the run's settings that rewards and environments need, and their shared error messages."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import ceil
from types import SimpleNamespace
from typing import Any

from padless.batch import Example
from padless.chat.images import ChatImages
from padless.chat.tokenizer import ChatTokenizer
from padless.config import DataConfig, EnvConfig
from padless.errors import UserError
from padless.images.identity import MARKER
from padless.terminal import is_main_rank, printable
from padless.worker.images import ImageHandle

# sqlite, `signal` and asyncio word their errors like this when they are used on the wrong thread.
_THREAD_ERROR = re.compile(r"(same|main|different|loop in) thread|threaded")
# An image in a message's text, whose delimiters `repr` has escaped.
_MARKER_IN_REPR = re.compile(ascii(MARKER.pattern)[1:-1].replace("\\", "\\\\"))


@dataclass(frozen=True)
class RunContext:
    """What rewards and environments need to know of the run: tokenizer, step counts and dataset columns."""

    chat: ChatTokenizer | None = None  # the policy's tokenizer and chat template
    columns: tuple[str, ...] = ()  # all columns of the dataset; a row may lack some of them
    steps: int = 0
    steps_per_epoch: int = 1
    prompt_columns: tuple[str, ...] = ()  # the columns that held the prompt, which stored rows leave out
    lists_are_text: bool = False  # lists and numbers arrive as strings, as from a CSV file
    episode_arguments: tuple[str, ...] = ()  # further arguments that a reward can take with an environment
    max_length: int | None = None  # the most tokens that an episode may have
    # Used to name config keys in error messages. With `data=mix` these look like
    # `data.sources.<name>.env.timeout`.
    data: DataConfig = field(default_factory=DataConfig)
    env: EnvConfig = field(default_factory=EnvConfig)

    @cached_property
    def images(self) -> ChatImages:
        return self.chat.images if self.chat else ChatImages()

    def with_image_handles(self, value: Any) -> Any:
        """Return a prompt, row or messages for user code, which gets a PIL image for each of its images."""
        return self.images.unmark(value, lambda key: ImageHandle(key, self.images.store[key].size))

    def trainer_state(self, steps_done: int) -> SimpleNamespace:
        """Return a stand-in for `transformers.TrainerState`, for a reward function's `trainer_state`.

        Unpickling the real class would make the subprocess that runs reward functions import torch.
        """
        return SimpleNamespace(
            global_step=steps_done,
            max_steps=self.steps,
            epoch=steps_done / self.steps_per_epoch,
            num_train_epochs=ceil(self.steps / self.steps_per_epoch),
            is_world_process_zero=is_main_rank(),
            is_local_process_zero=os.environ.get("LOCAL_RANK", "0") == "0",
        )

    def missing_column_error(
        self, label: str, column: str, example: Example, other_arguments: Sequence[str] = ()
    ) -> UserError:
        """Return the error for a function, named by `label`, that needs a column which the example lacks."""
        columns = printable(", ".join(map(str, example.row))) or "none"
        message = (
            f"{label} needs `{column}`, which example {example.index} lacks. "
            f"Columns besides the prompt: {columns}."
        )
        if column == "answer":
            key = self.data.key("columns.answer")
            message += f" Name the column that holds the answer with {key}=<column>."
        elif other_arguments:
            message += f" Other arguments that the function can take: {', '.join(other_arguments)}."
        return UserError(message)

    def thread_hint(self, reason: str) -> str:
        """Return advice to append to an error if user code ran on the wrong thread, and otherwise nothing."""
        if not _THREAD_ERROR.search(reason):
            return ""
        return (
            f"\nEach episode runs on its own thread. Set {self.env.key('main_thread')}=true to run all "
            f"synchronous functions on the main thread, or {self.env.key('concurrency')}=1 to do that and "
            "also run one episode at a time."
        )


def excerpt(value: object, limit: int = 80) -> str:
    """Return the value's `repr` for an error message, made safe to print and with a long middle cut out."""
    text = printable(_MARKER_IN_REPR.sub("[image]", repr(value)))
    return text if len(text) <= limit else f"{text[: limit // 2]}...{text[-limit // 2 :]}"
