"""The forms that data takes between the files and the loss: `Example`, `Episode` and `Batch`.

In shapes, N is the number of rows in a batch, and R the length to which responses are left-padded.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

# torch takes seconds to import, and reading data and planning need none of it. So the few methods that
# return tensors import it themselves.
if TYPE_CHECKING:
    from torch import Tensor

Tokens = NDArray[np.int64]  # a negative id is a token of an image, as `images/identity.py` explains
Messages = list[dict[str, Any]]
# What a recipe reads from each row of the data: replies to imitate, a chosen and a rejected reply, replies
# that are labelled good or bad, or a prompt alone.
Kind = Literal["replies", "pairs", "labelled", "prompts"]
# Why an episode ended: it finished, a turn reached the limit on new tokens, it reached the limit on turns, or
# it filled the context. "dropped" means that the prompt left no room in the context for even one reply, and
# "failed" that the agent or the environment raised or timed out.
End = Literal["done", "cut_off", "out_of_turns", "out_of_room", "dropped", "failed"]

EARLY_ENDS = ("cut_off", "out_of_room")  # not "out_of_turns": such an episode has had all its turns


@dataclass(frozen=True, eq=False)
class Sequence:
    """The token ids of a prompt, which has at least one token, followed by those of a response.

    Attributes:
        tokens: `[prompt + response]` token ids.
        prompt_length: The position of the first response token.
        loss_mask: `[response]`, true for the tokens to train on. None means all of them.
        replies: In an episode, the spans of `tokens` that the model sampled, which together are the response.
            The tokens between them, such as tool results, are attended to but never scored.
        temperature: The temperature of the response's log-probs. None means the model's, which in RL is the
            sampling temperature.
    """

    tokens: Tokens
    prompt_length: int
    loss_mask: NDArray[np.bool_] | None = None
    replies: tuple[range, ...] = ()
    temperature: float | None = None

    @property
    def spans(self) -> tuple[range, ...]:
        """The spans of `tokens` that make up the response."""
        return self.replies or (range(self.prompt_length, len(self.tokens)),)

    @property
    def response_positions(self) -> NDArray[np.int64]:
        """`[response]`: the position in `tokens` of each response token."""
        return np.concatenate([np.arange(span.start, span.stop) for span in self.spans])

    @property
    def response(self) -> Tokens:
        """`[response]`: the token ids of the response."""
        return self.tokens[self.response_positions]

    @cached_property
    def response_length(self) -> int:
        return sum(map(len, self.spans))


@dataclass(frozen=True, eq=False)
class Example:
    """One tokenised row of a dataset. The sampler draws `train.batch_size` of these for each step.

    Attributes:
        index: The example's index within its split of its data source.
        sequences: The row's tokens, which depend on the recipe's `reads=`. "replies" gives one or more
            sequences, "pairs" the chosen and then the rejected one, "labelled" one for each of
            `row["labels"]`, and "prompts" one with an empty response.
        prompt: The prompt as the data has it: a string or a list of chat messages.
        row: The row's other columns, by name.
        dialogue: The conversation that an episode starts from, if `prompt` does not hold all of it.
        source: The name of the example's dataset in a mix of datasets, or of its evaluation set, or empty.
    """

    index: int
    sequences: tuple[Sequence, ...]
    prompt: str | Messages = ""
    row: dict[str, Any] = field(default_factory=dict)
    dialogue: dict[str, Any] | None = None
    source: str = ""


@dataclass(frozen=True)
class ToolCall:
    """A call of a tool, parsed from the model's reply."""

    id: str
    name: str
    arguments: dict[str, Any]
    error: str | None = None  # if the call could not be parsed, the explanation that the model is shown


@dataclass(frozen=True)
class Reply:
    """One turn of the model, parsed into the text and the tool calls that an environment receives."""

    text: str  # without the reasoning, the tool calls and the end-of-turn token
    calls: tuple[ToolCall, ...] = ()


class Turn(NamedTuple):
    """The exact token ids that the model saw in one turn of an episode, and those that it sampled."""

    prompt_ids: Tokens
    completion_ids: list[int]


@dataclass(frozen=True)
class Completion:
    """A finished episode's text and messages, for reward functions. It exists only on the rank that ran it.

    Attributes:
        example: The example that the episode started from.
        text: The text of the last turn, without the end-of-turn token.
        ids: The token ids of the last turn, with the end-of-turn token.
        truncated: Whether the episode hit a limit on tokens, turns or context before it finished.
        turns: The token ids of every turn.
        messages: With an environment, the entire conversation.
        prompt_messages: How many of `messages` the first turn saw.
        environment: The id of the episode's environment object, which lives in a separate process.
        reward: The reward that the environment itself gave, if any.
        reward_extra: The values that an agent returned beside its `score`, to be logged.
        error: If the episode failed, or its agent raised at a limit, the reason.
        early_scores: By reward name, the scores that were computed before that object was closed.
        calls: With `env=agent`, a log record of each turn: its new messages, its reply, and as `parent` the
            index of the turn whose conversation it continues. `messages` is the last turn's conversation.
        tools: With `env=agent`, the tool schemas of the last turn.
    """

    example: Example
    text: str
    ids: list[int]
    truncated: bool
    turns: tuple[Turn, ...] = ()
    messages: Messages | None = None
    prompt_messages: int = 0
    environment: int | None = None
    reward: float | None = None
    early_scores: dict[str, Any] = field(default_factory=dict)
    reward_extra: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    calls: tuple[dict[str, Any], ...] = ()
    tools: list[dict[str, Any]] | None = None

    @property
    def after_prompt(self) -> Messages:
        """The messages from the model's first reply to its last, or one empty reply if there was none."""
        later = (self.messages or [])[self.prompt_messages :]
        while later and later[-1]["role"] != "assistant":
            later.pop()
        return later or [{"role": "assistant", "content": ""}]


def last_conversation(calls: Any) -> list[int]:
    """Return the indices of an agent's last call and of those that it continues, given `Completion.calls`."""
    turns = [len(calls) - 1] if calls else []
    while turns and (parent := calls[turns[-1]]["parent"]) is not None:
        turns.append(parent)
    return turns[::-1]


@dataclass(eq=False)
class Episode:
    """One sampled attempt at a prompt: one or more turns that get one reward, and one row of a `Batch`.

    Every rank has every episode, but only the rank that ran it has its `completion`.

    Attributes:
        sequences: The episode's tokens. There is more than one sequence if the chat template rewrote the
            history between turns, for example by dropping earlier reasoning, or if an agent held several
            conversations.
        logprobs: `[sampled tokens]`, the log-prob with which the engine sampled each token.
        end: Why the episode ended: "done", "cut_off", "out_of_turns", "out_of_room", "dropped" or "failed".
        entropy: The entropy of the sampling distribution, summed over the sampled tokens.
        tool_calls: The number of tool calls that the model made.
        tool_errors: The number of those calls that failed.
        seconds: The time spent in the environment.
        rank: The rank that ran the episode.
        completion: The episode's text and messages, for rewards. None on other ranks.
        versions: With a vLLM server, the training step of the weights that sampled each turn. If the weights
            were updated during a turn, it is the older step.
        source: The name of the dataset that the prompt came from, as in `Example.source`.
        index: The prompt's index in that dataset, as in `Example.index`.
        example: The example that the prompt came from.
        unscored: Set by `run.reward` if no reward gave the episode a score.
        turn_rewards: With an environment, the reward that it gave for each turn.
        turns_are_credited: Set when `Rollout.turn_rewards` is read. From then on, episodes that differ only
            in those rewards are a learning signal.
        forfeits: Whether `rollout.forfeit` gives the episode the lowest reward. By default it does if the
            episode hit a token limit.
        images: Keeps the images that an environment or agent returned in memory while the episode exists.
    """

    sequences: tuple[Sequence, ...]
    logprobs: NDArray[np.float32]
    end: End = "done"
    entropy: float = 0.0
    tool_calls: int = 0
    tool_errors: int = 0
    seconds: float = 0.0
    rank: int = 0
    completion: Completion | None = None
    versions: tuple[int, ...] = ()
    source: str = ""
    index: int = 0
    unscored: bool = False
    turn_rewards: tuple[float, ...] = ()
    example: Example | None = None
    turns_are_credited: bool = False
    forfeits: bool | None = None
    images: dict[int, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.forfeits is None:
            self.forfeits = self.end in EARLY_ENDS

    @property
    def is_void(self) -> bool:
        """Whether the episode has no tokens to score: it failed, or its prompt left no room to reply."""
        return self.end in ("dropped", "failed")

    @property
    def is_left_out(self) -> bool:
        """Whether losses ignore the episode: it has no tokens, or no reward scored it."""
        return self.unscored or self.is_void

    @property
    def truncated(self) -> bool:
        """Whether the episode hit a limit on tokens, turns or context before it finished."""
        return self.end != "done"

    @property
    def turn_lengths(self) -> list[int]:
        """The number of tokens that the model sampled in each turn."""
        return [len(span) for sequence in self.sequences for span in sequence.spans]


def merge_turns(turns: Iterable[Turn]) -> tuple[Sequence, ...]:
    """Join an episode's turns into as few sequences as possible.

    A turn extends the previous sequence if its prompt starts with exactly that sequence's tokens.
    """
    sequences: list[Sequence] = []
    for prompt, reply in turns:
        tokens = np.concatenate([prompt, np.asarray(reply, dtype=np.int64)])
        replies: tuple[range, ...] = (range(len(prompt), len(tokens)),)
        if sequences and np.array_equal(prompt[: len(sequences[-1].tokens)], sequences[-1].tokens):
            replies = (*sequences.pop().replies, *replies)
        sequences.append(Sequence(tokens, replies[0].start, replies=replies))
    return tuple(sequences)


@dataclass(frozen=True, eq=False)
class Batch:
    """N rows of unpadded tokens, each a sequence or an episode. Every rank holds the entire batch.

    Values that belong to response tokens, such as log-probs, masks and weights, are `[N, R]` tensors on the
    CPU, called columns. A column is left-padded, so `column[:, -1]` is each row's last response token. An
    episode's sampled tokens stand end to end in its row, however many turns and sequences it has.

    Attributes:
        sequences: The sequences of all rows, in order. An index into this tuple is a sequence id.
        sizes: `[N]`, the number of sequences in each row. It is 1 unless the row is an episode.
        groups: `[N]`, the index of the example that each row came from, among the batch's examples.
        width: R, which is at least the length of the longest response. A loss must not depend on it.
        longest: The length of the step's longest sequence, which `padding=global` pads to.
        paired: Whether rows 2i and 2i + 1 form a pair, which a loss always receives together.
        episodes: `[N]`, each row's `Episode`, or None for a row that is not an episode.
    """

    sequences: tuple[Sequence, ...]
    sizes: tuple[int, ...]
    groups: tuple[int, ...]
    width: int
    longest: int
    paired: bool = False
    episodes: tuple[Episode | None, ...] = ()

    @classmethod
    def of(cls, groups: Iterable[Iterable[Sequence | Episode]], paired: bool = False) -> Batch:
        """Build a batch with one row for each sequence or episode. Each group is the rows of one example."""
        members = [(index, member) for index, group in enumerate(groups) for member in group]
        rows = [member.sequences if isinstance(member, Episode) else (member,) for _, member in members]
        sequences = tuple(sequence for row in rows for sequence in row)
        if any(sequence.prompt_length < 1 for sequence in sequences):
            raise ValueError("Every sequence needs at least one prompt token before its response.")
        return cls(
            sequences=sequences,
            sizes=tuple(map(len, rows)),
            groups=tuple(index for index, _ in members),
            width=max(map(_count_response_tokens, rows), default=0),
            longest=max((len(sequence.tokens) for sequence in sequences), default=0),
            paired=paired,
            episodes=tuple(member if isinstance(member, Episode) else None for _, member in members),
        )

    @classmethod
    def of_examples(cls, examples: Iterable[Example], paired: bool = False) -> Batch:
        """Build a batch with one row for each sequence of each example. Pass `paired=True` for pairs."""
        return cls.of((example.sequences for example in examples), paired)

    def __len__(self) -> int:
        return len(self.sizes)

    def select(self, rows: Iterable[int]) -> Batch:
        """Return a batch of these rows, with the same padded width, so `tensor[rows]` still matches it."""
        rows = list(rows)
        return replace(
            self,
            sequences=tuple(self.sequences[seq_id] for row in rows for seq_id in self.seq_ids[row]),
            sizes=tuple(self.sizes[row] for row in rows),
            groups=tuple(self.groups[row] for row in rows),
            episodes=self.episodes and tuple(self.episodes[row] for row in rows),
        )

    @property
    def left_out(self) -> Tensor:
        """`[N]` bool: true for the episodes that no loss should count.

        Those are the ones that failed, that no reward scored, or whose prompt left no room for a reply.
        """
        import torch

        is_left_out = [bool(episode and episode.is_left_out) for episode in self.episodes]
        return torch.tensor(is_left_out or [False] * len(self), dtype=torch.bool)

    @cached_property
    def response_lengths(self) -> Tensor:
        """`[N]` int64: the number of response tokens in each row, over all turns of an episode."""
        import torch

        return torch.tensor(self._row_lengths, dtype=torch.long)

    @cached_property
    def response_mask(self) -> Tensor:
        """`[N, R]` bool: true at response tokens, and false at the padding on their left."""
        import torch

        return torch.arange(self.width) >= self.width - self.response_lengths[:, None]

    @cached_property
    def loss_mask(self) -> Tensor:
        """`[N, R]` bool: true at the response tokens to train on, which excludes a chat's user turns."""
        mask = self.response_mask.clone()
        for sequence, row, span in zip(self.sequences, self.seq_rows, self.response_slices):
            if sequence.loss_mask is not None:
                mask[row, span] = mask.new_tensor(sequence.loss_mask)
        return mask

    @cached_property
    def turn_ends(self) -> Tensor:
        """`[N, R]` bool: true at the last token of each turn. A row that is not an episode is one turn."""
        ends = self.response_mask.new_zeros(self.response_mask.shape)
        for sequence, row, span in zip(self.sequences, self.seq_rows, self.response_slices):
            ends[row, [span.start + end - 1 for end in accumulate(map(len, sequence.spans)) if end]] = True
        return ends

    @cached_property
    def turn_index(self) -> Tensor:
        """`[N, R]` int64: each sampled token's turn in its episode, counted from 0. It is 0 in padding."""
        return self.turn_ends.cumsum(-1) - self.turn_ends.long()

    def column(self, values: Iterable[Any]) -> Tensor:
        """Left-pad N arrays, each with one value per response token, into an `[N, width]` float tensor."""
        import torch

        column = torch.zeros(len(self), self.width)
        for row, row_values, length in zip(column, values, self._row_lengths, strict=True):
            row[self.width - length :] = torch.as_tensor(row_values).detach()
        return column

    @cached_property
    def seq_ids(self) -> list[range]:
        """For each row of the batch (one sample or episode), the indices of its sequences in `sequences`."""
        return [range(*ends) for ends in pairwise(accumulate(self.sizes, initial=0))]

    @cached_property
    def seq_rows(self) -> list[int]:
        """For each sequence, the index of the batch row (one sample or episode) that it belongs to."""
        return [row for row, size in enumerate(self.sizes) for _ in range(size)]

    @cached_property
    def response_slices(self) -> list[slice]:
        """For each sequence, where its response lies within its row of a left-padded `[N, width]` tensor."""
        slices = []
        for seq_ids, row_length in zip(self.seq_ids, self._row_lengths):
            lengths = (self.sequences[seq_id].response_length for seq_id in seq_ids)
            slices += [
                slice(*ends) for ends in pairwise(accumulate(lengths, initial=self.width - row_length))
            ]
        return slices

    @cached_property
    def _row_lengths(self) -> list[int]:
        return [_count_response_tokens(self.sequences[ids.start : ids.stop]) for ids in self.seq_ids]


def _count_response_tokens(sequences: Iterable[Sequence]) -> int:
    return sum(sequence.response_length for sequence in sequences)
