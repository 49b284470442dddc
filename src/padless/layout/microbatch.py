"""What one pass of the model computes: parts of sequences, and what they read of earlier passes."""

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
DENSE_LAYOUTS = LAYOUTS[:2]
DUMMY_TOKENS = 2

SeqIds = list[int]  # places in `Batch.sequences`


class SequenceSlice(NamedTuple):
    """A sequence's tokens from `start` to `stop`. Up to `own` it shares them with the part before it."""

    seq_id: int
    start: int
    new_start: int
    stop: int
    prefixes: tuple[Microbatch, ...] = ()  # that hold its tokens before `start`


@dataclass(eq=False, repr=False)
class Microbatch:
    """One that `ends` no sequence is held: it runs forward for its readers, and backward after them."""

    batch: Batch
    layout: str
    slices: list[SequenceSlice]  # in the row's order; a dummy has none
    # The sequences whose loss is taken here, in order, each with the held microbatches that have the rest.
    loss_seqs: dict[int, tuple[Microbatch, ...]] = field(default_factory=dict)

    @classmethod
    def from_batch(cls, batch: Batch, layout: str) -> Microbatch:
        """The whole batch in one pass."""
        numbers = range(len(batch.sequences))
        return cls(batch, layout, full_slices(batch, numbers, layout), dict.fromkeys(numbers, ()))

    @property
    def is_prefix(self) -> bool:
        return bool(self.slices) and not self.loss_seqs

    @property
    def spans(self) -> list[tuple[int, int]]:
        """The positions that are computed for each part, padding included."""
        if self.layout not in DENSE_LAYOUTS or not self.slices:
            return [(part.new_start, part.stop) for part in self.slices]
        width = self.batch.longest if self.layout == "global" else max(part.stop for part in self.slices)
        return [(0, width)] * len(self.slices)

    @property
    def num_tokens(self) -> int:
        """How many the model is fed."""
        return sum(stop - start for start, stop in self.spans) if self.slices else DUMMY_TOKENS

    @cached_property
    def target_positions(self) -> dict[int, Positions]:
        """For each sequence, in order, the positions of the response tokens that its part predicts."""
        predicted = {}
        for part in sorted(self.slices, key=lambda part: part.seq_id):
            spans = self.batch.sequences[part.seq_id].spans
            predicted[part.seq_id] = np.concatenate(
                [np.arange(max(span.start, part.start + 1), min(span.stop, part.stop + 1)) for span in spans]
            )
        return predicted

    @cached_property
    def segments(self) -> dict[int, Segment]:
        """Where each part lies in a packed row. Its ancestors in earlier passes are left out."""
        segments, before = {}, Segment(range(0), ())
        for part in self.slices:
            ancestors, missing = [], part.new_start - part.start
            for span in (*before.ancestors, before.span):
                if taken := span[:missing]:
                    ancestors.append(taken)
                    missing -= len(taken)
            own = range(before.span.stop, before.span.stop + part.stop - part.new_start)
            segments[part.seq_id] = before = Segment(own, tuple(ancestors))
        return segments

    @cached_property
    def cached_spans(self) -> dict[int, list[range]]:
        """The places of each sequence that goes on in a later pass, cut wherever one of them turns off."""
        paths = {
            part.seq_id: [span for span in (*segment.ancestors, segment.span) if span]
            for part, segment in zip(self.slices, self.segments.values())
            if part.stop < len(self.batch.sequences[part.seq_id].tokens)
        }
        cuts = sorted({end for path in paths.values() for span in path for end in (span.start, span.stop)})
        return {
            number: [
                range(*ends)
                for span in path
                for ends in pairwise(cuts[bisect_left(cuts, span.start) : bisect_left(cuts, span.stop) + 1])
            ]
            for number, path in paths.items()
        }


def full_slices(batch: Batch, numbers: Iterable[int], layout: str) -> list[SequenceSlice]:
    walk = (
        PrefixTrie.for_batch(batch).walk(numbers) if layout == "shared_prefix" else ((n, 0) for n in numbers)
    )
    return [SequenceSlice(number, 0, shared, len(batch.sequences[number].tokens)) for number, shared in walk]


def count_new_tokens(parts: list[SequenceSlice]) -> int:
    return sum(part.stop - part.new_start for part in parts)


Positions = NDArray[np.int64]


class Segment(NamedTuple):
    """A stretch of a packed row. It attends to its ancestors, in order, and causally to itself.

    An ancestor that an earlier pass computed has places past the row's end: see `Inputs.past`.
    """

    span: range
    ancestors: tuple[range, ...]

    @property
    def positions(self) -> Positions:
        """Where in the row each token of the whole sequence sits."""
        return np.concatenate([np.arange(span.start, span.stop) for span in (*self.ancestors, self.span)])
