"""The microbatch: which tokens of which sequences one call of the model computes.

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
# If a microbatch shares any prefix, GPU attention copies each sequence's keys and values together. Judged by
# the bytes moved, copying this many tokens costs as much as computing one token of Qwen3-0.6B. For a wider
# model the true number is higher.
COPIES_PER_TOKEN = 30
# The fixed cost, in tokens, of the two extra model calls that caching a prefix takes: reading the weights
# and, on a GPU, launching kernels.
CPU_PREFIX_OVERHEAD, GPU_PREFIX_OVERHEAD = 64, 1024

SeqIds = list[int]  # indices into `Batch.sequences`
Positions = NDArray[np.int64]


class Segment(NamedTuple):
    """The tokens that one sequence adds to a packed row (`span`), and where its earlier tokens are.

    A prefix that sequences share is stored once. `ancestors` are the spans that hold this sequence's prefix,
    in order, and the tokens of `span` attend to those and causally to each other. For "ABC" and "ABD" packed
    as "ABCD", the second sequence has `span=range(3, 4)` and `ancestors=(range(0, 2),)`.

    Spans are indices into the packed `input_ids`. Indices past its end refer to prefixes that earlier
    microbatches computed and cached, as `ModelInputs.read_spans` lists them.
    """

    span: range
    ancestors: tuple[range, ...]

    @property
    def num_keys(self) -> int:
        """The number of tokens that this sequence attends to: its unshared tokens plus its shared prefix."""
        return len(self.span) + sum(map(len, self.ancestors))

    @property
    def positions(self) -> Positions:
        """The index in the packed `input_ids` of each token of the sequence, including the shared prefix."""
        return np.concatenate([np.arange(span.start, span.stop) for span in (*self.ancestors, self.span)])


class SequenceSlice(NamedTuple):
    """The tokens `start:stop` of one sequence, which a microbatch computes.

    The tokens `start:new_start` are a prefix shared with the sequence before it in the packed row, so only
    `new_start:stop` take up room there. All three indices count from the start of the sequence.
    """

    seq_id: int
    start: int
    new_start: int
    stop: int
    prefixes: tuple[Microbatch, ...] = ()  # the prefix microbatches that compute the tokens before `start`


@dataclass(eq=False, repr=False)
class Microbatch:
    """The tokens that one call of the model computes, and the sequences whose loss is computed after it."""

    batch: Batch
    layout: str
    slices: list[SequenceSlice]  # in the order of the row. A dummy microbatch has none
    # The sequences whose loss is computed after this microbatch, by ascending id. Each maps to the earlier
    # microbatches that computed and cached its leading tokens.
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
        """For each sequence, the `(start, stop)` range of tokens that this microbatch computes.

        The indices count from the start of that sequence. With packing, a prefix that is already computed for
        another sequence or microbatch is left out. With padding, every range is `(0, padded length)`.
        """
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
        """Map each sequence id to the indices of the response tokens that this microbatch predicts.

        The indices count from the start of that sequence. The ids are in ascending order.
        """
        positions = {}
        for part in sorted(self.slices, key=lambda part: part.seq_id):
            spans = self.batch.sequences[part.seq_id].spans
            # Each token predicts the next, so the targets are positions `start + 1` to `stop`, inclusive.
            positions[part.seq_id] = np.concatenate(
                [np.arange(max(span.start, part.start + 1), min(span.stop, part.stop + 1)) for span in spans]
            )
        return positions

    @cached_property
    def segments(self) -> dict[int, Segment]:
        """Map each sequence id to a `Segment`: where that sequence's tokens lie in the packed `input_ids`.

        A sequence's leading tokens are not included if an earlier microbatch computed them.
        """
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
        """The spans of the packed `input_ids` whose keys and values must be kept for later microbatches.

        The result has an entry for each sequence that a later microbatch continues, by sequence id. A span
        ends wherever two such sequences diverge, so any two spans are equal or disjoint.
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
    """Return a `SequenceSlice` that covers all tokens of each of these sequences.

    Under the `shared_prefix` layout they are sorted so that sequences with a common prefix are adjacent.
    """
    if layout == "shared_prefix":
        members = PrefixTrie.for_batch(batch).walk(seq_ids)
    else:
        members = ((seq_id, 0) for seq_id in seq_ids)
    return [
        SequenceSlice(seq_id, 0, shared, len(batch.sequences[seq_id].tokens)) for seq_id, shared in members
    ]


def count_new_tokens(slices: list[SequenceSlice]) -> int:
    """Return the number of tokens in these slices of sequences, counting each shared prefix once."""
    return sum(part.stop - part.new_start for part in slices)


@dataclass(frozen=True)
class PlanLimits:
    """The settings that decide how a batch is cut into microbatches.

    Set either `max_tokens`, the tokens in a microbatch, or `size`, the sequences or preference pairs in one.
    """

    layout: str
    max_tokens: int | None = None  # the token budget of a microbatch, padding included
    size: int | None = None  # the number of sequences, or pairs, in a microbatch
    sort: bool = True  # whether sequences may be reordered
    ranks: int = 1
    hidden_size: int = 1024  # sets the cost of attention relative to the linear layers
    sharing_costs: bool = False  # true on a GPU, where a microbatch shares prefixes only if that saves work
    across_passes: bool = True  # whether the model can continue a sequence in a later microbatch
    whole_images: bool = False  # whether a run of image tokens must stay in one microbatch, even over budget

    def __str__(self) -> str:
        return str(self.size) if self.size else f"up to {self.max_tokens:,} positions"

    @property
    def splits_sequences(self) -> bool:
        """Whether one sequence may be spread over several microbatches."""
        return self.across_passes and not self.size and self.layout not in DENSE_LAYOUTS

    @property
    def prefix_overhead(self) -> int:
        """The fixed cost of computing a prefix in a separate microbatch, which saves its keys and values.

        This is the overhead of one more call of the model, in units of one token's compute. It is capped at
        an eighth of the token budget, `max_tokens`, since a budget is assumed to be large enough to make that
        overhead small.
        """
        overhead = GPU_PREFIX_OVERHEAD if self.sharing_costs else CPU_PREFIX_OVERHEAD
        return min(overhead, (self.max_tokens or 0) // 8)

    def cost(self, spans: Iterable[tuple[int, int]]) -> float:
        """Estimate the cost of computing these `(start, end)` token ranges, in units of one token's compute.

        The indices count from the start of each sequence. A token costs 1 for the linear layers, plus a term
        for attention that grows with its index.
        """
        # A token takes about 24 d^2 FLOPs in a block's linear layers, and 4 d for each key that it reads.
        return sum((end - start) * (1 + (start + end) / (12 * self.hidden_size)) for start, end in spans)

    def sharing_gain(self, slices: list[SequenceSlice]) -> int:
        """Estimate the net gain from computing the common prefixes of these sequences only once.

        Sharing saves computing the prefixes again, but on a GPU attention must then copy each sequence's keys
        and values together. Only the sign of the result matters. The result is an integer so that gains add
        up exactly.
        """
        if not self.sharing_costs:
            return 0
        token = 36 * self.hidden_size  # one token's cost, on a scale where attending to one key costs 2
        return sum(
            shared * (token + 3 * shared) - stop * token // COPIES_PER_TOKEN
            for _, _, shared, stop, _ in slices
        )
