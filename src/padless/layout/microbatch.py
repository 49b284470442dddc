"""The microbatch: which slices of which sequences one pass of the model computes.

`PlanLimits` has the limits on a microbatch, and the cost model by which plans are compared.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from padless.batch import Batch
from padless.layout.trie import PrefixTrie

LAYOUTS = ("global", "per_microbatch", "packed", "shared_prefix")
DENSE_LAYOUTS = LAYOUTS[:2]  # one padded row for each sequence. The other layouts have a single packed row
DUMMY_TOKENS = 2  # the length of a dummy microbatch

FORWARD_COST = 1 / 3  # the cost of a forward pass alone, relative to forward and backward together
# On a GPU, attention gathers the keys of a microbatch that shares any prefix. Judged by the bytes moved, this
# many gathered keys cost as much as computing one token. In a model wider than Qwen3-0.6B it takes more.
COPIES_PER_TOKEN = 30
# The fixed cost of a prefix microbatch's two passes, in tokens: reading the weights, and on a GPU launches.
CPU_PREFIX_OVERHEAD, GPU_PREFIX_OVERHEAD = 64, 1024

SeqIds = list[int]  # indices into `Batch.sequences`
Positions = NDArray[np.int64]


class Segment(NamedTuple):
    """A span of a packed row that attends to its ancestor spans, in order, and causally to itself.

    The ancestors hold the sequence's earlier tokens. An ancestor that an earlier pass computed has positions
    past the end of the row, as `ModelInputs.read_spans` lists them.
    """

    span: range
    ancestors: tuple[range, ...]

    @property
    def num_keys(self) -> int:
        """The number of tokens in the segment and its ancestors together."""
        return len(self.span) + sum(map(len, self.ancestors))

    @property
    def positions(self) -> Positions:
        """The position in the packed row of each of the sequence's tokens, ancestors first."""
        return np.concatenate([np.arange(span.start, span.stop) for span in (*self.ancestors, self.span)])


class SequenceSlice(NamedTuple):
    """The tokens of one sequence, from `start` to `stop`, that a microbatch computes.

    The tokens before `new_start` are shared with the previous slice in the row, and so take no room.
    """

    seq_id: int
    start: int
    new_start: int
    stop: int
    prefixes: tuple[Microbatch, ...] = ()  # the prefix microbatches that compute the tokens before `start`


@dataclass(eq=False, repr=False)
class Microbatch:
    """The slices of sequences that one pass of the model computes, and the losses that follow that pass."""

    batch: Batch
    layout: str
    slices: list[SequenceSlice]  # in the order of the row. A dummy microbatch has none
    # The sequences whose loss is computed after this pass, by ascending id. Each maps to the prefix
    # microbatches that compute its earlier tokens.
    loss_seqs: dict[int, tuple[Microbatch, ...]] = field(default_factory=dict)

    @classmethod
    def from_batch(cls, batch: Batch, layout: str) -> Microbatch:
        """Return one microbatch that holds the entire batch."""
        seq_ids = range(len(batch.sequences))
        return cls(batch, layout, full_slices(batch, seq_ids, layout), dict.fromkeys(seq_ids, ()))

    @property
    def is_prefix(self) -> bool:
        """Whether this microbatch only computes tokens for later microbatches, and has no loss of its own."""
        return bool(self.slices) and not self.loss_seqs

    @property
    def spans(self) -> list[tuple[int, int]]:
        """The start and stop of the token positions that are computed for each slice, padding included."""
        if self.layout not in DENSE_LAYOUTS or not self.slices:
            return [(part.new_start, part.stop) for part in self.slices]
        width = self.batch.longest if self.layout == "global" else max(part.stop for part in self.slices)
        return [(0, width)] * len(self.slices)

    @property
    def num_tokens(self) -> int:
        """The number of tokens that the model is fed, padding included."""
        return sum(stop - start for start, stop in self.spans) if self.slices else DUMMY_TOKENS

    @cached_property
    def target_positions(self) -> dict[int, Positions]:
        """By ascending sequence id, the positions of the response tokens that this microbatch predicts."""
        positions = {}
        for part in sorted(self.slices, key=lambda part: part.seq_id):
            spans = self.batch.sequences[part.seq_id].spans
            # Each token predicts the next, so the targets lie one position after the slice's tokens.
            positions[part.seq_id] = np.concatenate(
                [np.arange(max(span.start, part.start + 1), min(span.stop, part.stop + 1)) for span in spans]
            )
        return positions

    @cached_property
    def segments(self) -> dict[int, Segment]:
        """By sequence id, where each slice lies in the packed row. Cached ancestors are left out."""
        segments, previous = {}, Segment(range(0), ())
        for part in self.slices:
            ancestors, missing = [], part.new_start - part.start
            for span in (*previous.ancestors, previous.span):
                if shared := span[:missing]:
                    ancestors.append(shared)
                    missing -= len(shared)
            start = previous.span.stop
            previous = Segment(range(start, start + part.stop - part.new_start), tuple(ancestors))
            segments[part.seq_id] = previous
        return segments

    @cached_property
    def cached_spans(self) -> dict[int, list[range]]:
        """By sequence id, the spans of the packed row to cache for a sequence that continues in a later pass.

        Spans are cut wherever one of these sequences branches off, so two spans are equal or disjoint.
        """
        paths = {
            part.seq_id: [span for span in (*segment.ancestors, segment.span) if span]
            for part, segment in zip(self.slices, self.segments.values())
            if part.stop < len(self.batch.sequences[part.seq_id].tokens)
        }
        cuts = sorted({end for path in paths.values() for span in path for end in (span.start, span.stop)})
        return {
            seq_id: [
                range(*ends)
                for span in path
                for ends in pairwise(cuts[bisect_left(cuts, span.start) : bisect_left(cuts, span.stop) + 1])
            ]
            for seq_id, path in paths.items()
        }


def full_slices(batch: Batch, seq_ids: Iterable[int], layout: str) -> list[SequenceSlice]:
    """Return a slice over all tokens of each sequence. Under `shared_prefix` they come in trie order."""
    if layout == "shared_prefix":
        members = PrefixTrie.for_batch(batch).walk(seq_ids)
    else:
        members = ((seq_id, 0) for seq_id in seq_ids)
    return [
        SequenceSlice(seq_id, 0, shared, len(batch.sequences[seq_id].tokens)) for seq_id, shared in members
    ]


def count_new_tokens(slices: list[SequenceSlice]) -> int:
    """Return the length of the packed row that holds these slices, in which a shared token appears once."""
    return sum(part.stop - part.new_start for part in slices)


@dataclass(frozen=True)
class PlanLimits:
    """The settings that decide how a batch is cut into microbatches. Set either `max_tokens` or `size`."""

    layout: str
    max_tokens: int | None = None  # the token budget of a microbatch, padding included
    size: int | None = None  # the number of sequences, or pairs, in a microbatch
    sort: bool = True  # whether sequences may be reordered
    ranks: int = 1
    hidden_size: int = 1024  # sets the cost of attention relative to the linear layers
    sharing_costs: bool = False  # true on a GPU, where a microbatch shares prefixes only if that saves work
    across_passes: bool = True  # whether the model can continue a sequence from the prefix cache

    def __str__(self) -> str:
        return str(self.size) if self.size else f"up to {self.max_tokens:,} positions"

    @property
    def splits_sequences(self) -> bool:
        """Whether one sequence may be spread over several microbatches."""
        return self.across_passes and not self.size and self.layout not in DENSE_LAYOUTS

    @property
    def prefix_overhead(self) -> int:
        """The fixed cost of one more prefix microbatch, in tokens.

        It is at most an eighth of the token budget, since a budget is assumed to make a pass efficient.
        """
        overhead = GPU_PREFIX_OVERHEAD if self.sharing_costs else CPU_PREFIX_OVERHEAD
        return min(overhead, (self.max_tokens or 0) // 8)

    def cost(self, spans: Iterable[tuple[int, int]]) -> float:
        """Estimate the work of computing these `(start, end)` spans of sequences, in tokens.

        A token counts 1 for the linear layers, plus a term for attention that grows with its position.
        """
        # A token takes about 24 d^2 FLOPs in a block's linear layers, and 4 d for each key that it reads.
        return sum((end - start) * (1 + (start + end) / (12 * self.hidden_size)) for start, end in spans)

    def sharing_gain(self, slices: list[SequenceSlice]) -> int:
        """Estimate the work that sharing prefixes among these slices saves, minus the gathers that it adds.

        Only the sign matters. The result is an integer so that the gains of several groups add up exactly.
        """
        if not self.sharing_costs:
            return 0
        token = 36 * self.hidden_size  # one token's cost, in units in which a forward pass reads a key for 2
        return sum(
            shared * (token + 3 * shared) - stop * token // COPIES_PER_TOKEN
            for _, _, shared, stop, _ in slices
        )
