"""The forms that data takes between the files and the loss."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Tokens = NDArray[np.int32]
Messages = list[dict[str, Any]]
# What a recipe needs of a row: replies to imitate, a chosen and a rejected reply, or a prompt alone.
Kind = Literal["replies", "pairs", "prompts"]


@dataclass(frozen=True, eq=False)
class Sequence:
    """A prompt of at least one token, then a response."""

    tokens: Tokens  # [prompt + response]
    prompt_length: int
    loss_mask: NDArray[np.bool_] | None = None  # [response]; None supervises all of it

    @property
    def response(self) -> Tokens:
        return self.tokens[self.prompt_length :]


@dataclass(frozen=True, eq=False)
class Example:
    """One row of the data, and one draw of the sampler.

    It holds one sequence or several for `replies`, the chosen and then the rejected one for `pairs`, and
    one with an empty response for `prompts`.
    """

    index: int  # in its split
    sequences: tuple[Sequence, ...]
    prompt: str | Messages = ""  # as the data has it; `prompts` only
    row: dict[str, Any] = field(default_factory=dict)  # the other columns; `prompts` only


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]
    error: str | None = None  # why the call could not be read, in words for the model


@dataclass(frozen=True)
class Reply:
    """One turn of the model's, as an environment sees it."""

    text: str  # without the reasoning, the calls and the terminator
    calls: tuple[ToolCall, ...] = ()


class Turn(NamedTuple):
    """Exactly what the model saw, and what it sampled."""

    prompt_ids: Tokens
    completion_ids: list[int]


@dataclass(frozen=True)
class Completion:
    """An episode as a reward sees it. Only the rank that played it has one."""

    example: Example
    text: str  # of the last turn, without the terminator
    ids: list[int]  # of the last turn, with the terminator
    truncated: bool  # cut off, or out of turns or of room
    turns: tuple[Turn, ...] = ()
    # With an environment:
    messages: Messages | None = None  # the whole dialogue
    prompt_messages: int = 0  # how many of them the first turn saw
    environment: int | None = None  # the handle of its instance
    reward: float | None = None  # the environment's own


@dataclass(frozen=True, eq=False)
class Batch:
    """N ragged sequences. Whatever is per response token is a left-padded `[N, R]` column beside it."""

    sequences: tuple[Sequence, ...]
    groups: tuple[int, ...]  # [N] which of the step's examples each sequence came from
    width: int  # R: at least the longest response; nothing may be derived from it
    longest: int  # the step's longest sequence, which `padding=global` pads to
    paired: bool = False  # rows 2i and 2i + 1 always share a microbatch

    @classmethod
    def of(cls, groups: Iterable[Iterable[Sequence]], paired: bool = False) -> "Batch":
        members = [(number, sequence) for number, group in enumerate(groups) for sequence in group]
        if any(sequence.prompt_length < 1 for _, sequence in members):
            raise ValueError("A sequence needs a prompt token to predict its first response token from.")
        return cls(
            sequences=tuple(sequence for _, sequence in members),
            groups=tuple(number for number, _ in members),
            width=max((len(sequence.response) for _, sequence in members), default=0),
            longest=max((len(sequence.tokens) for _, sequence in members), default=0),
            paired=paired,
        )

    @classmethod
    def of_examples(cls, examples: Iterable[Example], paired: bool = False) -> "Batch":
        return cls.of((example.sequences for example in examples), paired)

    def __len__(self) -> int:
        return len(self.sequences)

    def select(self, rows: Iterable[int]) -> "Batch":
        """These rows at the same width, so that `column[rows]` still lines up."""
        rows = list(rows)
        return replace(
            self,
            sequences=tuple(self.sequences[row] for row in rows),
            groups=tuple(self.groups[row] for row in rows),
        )

    @cached_property
    def response_lengths(self) -> Tensor:  # [N]
        return torch.tensor([len(sequence.response) for sequence in self.sequences], dtype=torch.long)

    @cached_property
    def response_mask(self) -> Tensor:  # [N, R]
        return torch.arange(self.width) >= self.width - self.response_lengths[:, None]

    @cached_property
    def loss_mask(self) -> Tensor:  # [N, R]
        mask = self.response_mask.clone()
        for row, sequence in enumerate(self.sequences):
            if sequence.loss_mask is not None:
                mask[row, self.width - len(sequence.response) :] = torch.tensor(sequence.loss_mask)
        return mask

    def column(self, values: Iterable[Iterable[float]]) -> Tensor:  # [N, R]
        """One value per response token, row by row, as a column."""
        column = torch.zeros(len(self), self.width)
        column[self.response_mask] = torch.tensor([value for row in values for value in row]).float()
        return column
