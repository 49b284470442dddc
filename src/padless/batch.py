"""The forms that data takes between the files and the loss."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Tokens = NDArray[np.int32]
Messages = list[dict[str, Any]]
# What a recipe needs of a row: replies to imitate, a chosen and a rejected reply, a reply that is labelled
# good or bad, or a prompt alone.
Kind = Literal["replies", "pairs", "labelled", "prompts"]
# Why an episode has no more turns. One that is dropped has had none: its task left no room for a reply.
End = Literal["done", "cut_off", "out_of_turns", "out_of_room", "dropped"]
OF_SEVERAL_TURNS = "of_several_turns"  # marks lengths that a turn's limit does not apply to


@dataclass(frozen=True, eq=False)
class Sequence:
    """A prompt of at least one token, then a response."""

    tokens: Tokens  # [prompt + response]
    prompt_length: int
    loss_mask: NDArray[np.bool_] | None = None  # [response]; None supervises all of it
    # In an episode, the response is these parts of `tokens`. What lies between them is read, never scored.
    replies: tuple[range, ...] = ()

    @property
    def spans(self) -> tuple[range, ...]:
        return self.replies or (range(self.prompt_length, len(self.tokens)),)

    @property
    def response_positions(self) -> NDArray[np.int64]:
        return np.concatenate([np.arange(span.start, span.stop) for span in self.spans])

    @property
    def response(self) -> Tokens:
        return self.tokens[self.response_positions]

    @cached_property
    def response_length(self) -> int:
        return sum(map(len, self.spans))


@dataclass(frozen=True, eq=False)
class Example:
    """One row of the data, and one draw of the sampler.

    It holds one sequence or several for `replies`, the chosen and then the rejected one for `pairs`, one
    for each of `row["labels"]` for `labelled`, and one with an empty response for `prompts`.
    """

    index: int  # in its split
    sequences: tuple[Sequence, ...]
    prompt: str | Messages = ""  # as the data has it
    row: dict[str, Any] = field(default_factory=dict)  # the other columns
    dialogue: dict[str, Any] | None = None  # what an episode starts from, where `prompt` is not all of it
    source: str = ""  # its name in a mix, or its evaluation set's. Each counts its own examples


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
    # By name, what the rewards that read its instance gave, before that was closed.
    early_scores: dict[str, Any] = field(default_factory=dict)

    @property
    def after_prompt(self) -> Messages:
        """An episode's replies, and the observations between them. One without a turn has an empty reply."""
        later = (self.messages or [])[self.prompt_messages :]
        while later and later[-1]["role"] != "assistant":
            later.pop()
        return later or [{"role": "assistant", "content": ""}]


@dataclass(eq=False)
class Episode:
    """RL's unit: one or more turns and one reward. Every rank has all but its `completion`."""

    sequences: tuple[Sequence, ...]  # more than one where the template rewrote the history
    logprobs: NDArray[np.float32]  # of each sampled token, as the engine saw it
    end: End = "done"
    entropy: float = 0.0  # summed over the sampled tokens
    tool_calls: int = 0
    tool_errors: int = 0
    seconds: float = 0.0  # in the environment
    rank: int = 0  # that played it
    completion: Completion | None = None
    versions: tuple[int, ...] = ()  # from a server, for each turn: the steps that had made its oldest weights
    source: str = ""  # its example's
    index: int = 0  # its example's, in its split
    unscored: bool = False  # set by `run.reward` if no reward graded it

    @property
    def is_left_out(self) -> bool:
        """Of every loss and its denominator."""
        return self.unscored or self.end == "dropped"

    @property
    def truncated(self) -> bool:
        return self.end != "done"

    @property
    def turn_lengths(self) -> list[int]:
        return [len(span) for sequence in self.sequences for span in sequence.spans]


def merge_turns(turns: Iterable[Turn]) -> tuple[Sequence, ...]:
    """A turn lengthens the sequence before it if it saw exactly that, and starts a new one if not."""
    sequences: list[Sequence] = []
    for prompt, reply in turns:
        tokens = np.concatenate([prompt, np.asarray(reply, dtype=np.int32)])
        replies: tuple[range, ...] = (range(len(prompt), len(tokens)),)
        if sequences and np.array_equal(prompt[: len(sequences[-1].tokens)], sequences[-1].tokens):
            replies = (*sequences.pop().replies, *replies)
        sequences.append(Sequence(tokens, replies[0].start, replies=replies))
    return tuple(sequences)


@dataclass(frozen=True, eq=False)
class Batch:
    """N rows, each a sequence or an episode. What is per response token is a left-padded `[N, R]` column.

    An episode's responses stand end to end in its row, so no loss can tell how many sequences it became.
    """

    sequences: tuple[Sequence, ...]  # row after row
    sizes: tuple[int, ...]  # [N] how many of them each row has
    groups: tuple[int, ...]  # [N] which of the step's examples each row came from
    width: int  # R: at least the longest response; nothing may be derived from it
    longest: int  # the step's longest sequence, which `padding=global` pads to
    paired: bool = False  # rows 2i and 2i + 1 are one pair, whose loss is taken together
    episodes: tuple[Episode | None, ...] = ()  # [N] the episode of each row that is one

    @classmethod
    def of(cls, groups: Iterable[Iterable[Sequence | Episode]], paired: bool = False) -> "Batch":
        members = [(number, member) for number, group in enumerate(groups) for member in group]
        rows = [(n, member.sequences if isinstance(member, Episode) else (member,)) for n, member in members]
        sequences = tuple(sequence for _, row in rows for sequence in row)
        if any(sequence.prompt_length < 1 for sequence in sequences):
            raise ValueError("A sequence needs a prompt token to predict its first response token from.")
        return cls(
            sequences=sequences,
            sizes=tuple(len(row) for _, row in rows),
            groups=tuple(number for number, _ in rows),
            width=max((sum(sequence.response_length for sequence in row) for _, row in rows), default=0),
            longest=max((len(sequence.tokens) for sequence in sequences), default=0),
            paired=paired,
            episodes=tuple(member if isinstance(member, Episode) else None for _, member in members),
        )

    @classmethod
    def of_examples(cls, examples: Iterable[Example], paired: bool = False) -> "Batch":
        return cls.of((example.sequences for example in examples), paired)

    def __len__(self) -> int:
        return len(self.sizes)

    def select(self, rows: Iterable[int]) -> "Batch":
        """These rows at the same width, so that `column[rows]` still lines up."""
        rows = list(rows)
        return replace(
            self,
            sequences=tuple(self.sequences[number] for row in rows for number in self.seq_ids[row]),
            sizes=tuple(self.sizes[row] for row in rows),
            groups=tuple(self.groups[row] for row in rows),
            episodes=self.episodes and tuple(self.episodes[row] for row in rows),
        )

    @property
    def left_out(self) -> Tensor:  # [N] episodes that have no score
        marks = [bool(episode and episode.is_left_out) for episode in self.episodes]
        return torch.tensor(marks or [False] * len(self), dtype=torch.bool)

    @cached_property
    def seq_ids(self) -> list[range]:  # [N] each row's places in `sequences`
        return [range(*ends) for ends in pairwise(accumulate(self.sizes, initial=0))]

    @cached_property
    def seq_rows(self) -> list[int]:  # [sequences]
        return [row for row, size in enumerate(self.sizes) for _ in range(size)]

    @cached_property
    def response_slices(self) -> list[slice]:  # [sequences] where each response lies in its row of a column
        places = []
        for numbers in self.seq_ids:
            lengths = [self.sequences[number].response_length for number in numbers]
            places += [
                slice(*ends) for ends in pairwise(accumulate(lengths, initial=self.width - sum(lengths)))
            ]
        return places

    @cached_property
    def response_lengths(self) -> Tensor:  # [N]
        totals = [sum(self.sequences[number].response_length for number in row) for row in self.seq_ids]
        lengths = torch.tensor(totals, dtype=torch.long)
        turns = sum(len(sequence.spans) for sequence in self.sequences)
        vars(lengths)[OF_SEVERAL_TURNS] = turns > sum(map(bool, self.sizes))
        return lengths

    @cached_property
    def response_mask(self) -> Tensor:  # [N, R]
        return torch.arange(self.width) >= self.width - self.response_lengths[:, None]

    @cached_property
    def loss_mask(self) -> Tensor:  # [N, R]
        mask = self.response_mask.clone()
        for sequence, row, place in zip(self.sequences, self.seq_rows, self.response_slices):
            if sequence.loss_mask is not None:
                mask[row, place] = torch.tensor(sequence.loss_mask)
        return mask

    def column(self, values: Iterable[Any]) -> Tensor:  # [N, R]
        """One value per response token, row by row, as a column."""
        column = torch.zeros(len(self), self.width)
        for row, own, length in zip(column, values, self.response_lengths.tolist(), strict=True):
            row[self.width - length :] = torch.as_tensor(own).detach()
        return column
