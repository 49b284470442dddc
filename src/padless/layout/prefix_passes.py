"""Decides which prefixes get passes of their own, so that later microbatches read them from the prefix cache.

A prefix is cached when the sequences that start with it are too many for one microbatch, or when a single
sequence is over the token budget.

The decision is made for a *trunk* of the trie at a time: the path from the root that has most of the tokens
below it. Rows that each extend the previous one, such as the turns of a dialogue, make a long trunk with a
fork every few tokens. No span between two forks is worth a pass of its own, but the trunk is.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from padless.batch import Batch
from padless.layout.microbatch import (
    FORWARD_COST,
    Microbatch,
    PlanLimits,
    SeqIds,
    SequenceSlice,
    count_new_tokens,
    full_slices,
)
from padless.layout.trie import PrefixTrie

# A trunk continues past a fork if one branch has this fraction of the tokens. All other branches therefore
# shrink geometrically, and planning visits each sequence only a logarithmic number of times.
MAIN_BRANCH_FRACTION = 0.75


class _Fork(NamedTuple):
    """A branching point on a trunk."""

    depth: int  # the number of tokens that the sequences passing through it have in common
    num_tokens: int  # still to be computed for those sequences, with each shared token counted once
    num_units: int  # the number of rows or pairs that those sequences belong to
    branches: list[range]  # the sequences that leave the trunk here, as indices in trie order


class PrefixPlanner:
    """Builds one rank's prefix microbatches, and tracks how much of each sequence they compute."""

    def __init__(self, limits: PlanLimits, batch: Batch) -> None:
        self.limits, self.batch = limits, batch
        self.microbatches: list[Microbatch] = []  # each comes after those that it reads
        # By sequence id: how many of its tokens are cached, and the microbatches that compute them.
        self._cached: dict[int, tuple[int, tuple[Microbatch, ...]]] = {}

    def prefixes(self, seq_id: int) -> tuple[Microbatch, ...]:
        """Return the prefix microbatches that compute the start of a sequence, in order."""
        return self._cached.get(seq_id, (0, ()))[1]

    def cached_length(self, seq_id: int) -> int:
        """Return how many of a sequence's leading tokens the prefix microbatches compute."""
        return self._cached.get(seq_id, (0, ()))[0]

    def remaining_slices(self, seq_ids: SeqIds) -> list[SequenceSlice]:
        """Return the uncached tokens of these sequences, as one row that shares as much as it can.

        A sequence that is cached to its end gets no slice.
        """
        if not self._cached:
            return full_slices(self.batch, seq_ids, self.limits.layout)
        by_prefix: dict[tuple[int, tuple[Microbatch, ...]], SeqIds] = {}
        for seq_id in seq_ids:
            start, prefixes = self._cached.get(seq_id, (0, ()))
            if start < len(self.batch.sequences[seq_id].tokens):
                by_prefix.setdefault((start, prefixes[-1:]), []).append(seq_id)
        return [
            SequenceSlice(
                part.seq_id, start, max(start, part.new_start), part.stop, self.prefixes(part.seq_id)
            )
            for (start, _), consumers in by_prefix.items()
            for part in full_slices(self.batch, consumers, self.limits.layout)
        ]

    def cache_shared_prefixes(self, units: list[SeqIds]) -> None:
        """Walk down the trie, and cache the trunk of each subtree that is too large for one microbatch.

        A trunk is cached only if that saves work. It is computed in full passes, and each sequence reads it
        up to the fork where the sequence branches off.
        """
        trie, budget = PrefixTrie.for_batch(self.batch), self.limits.max_tokens
        assert budget
        unit_index = {seq_id: index for index, unit in enumerate(units) for seq_id in unit}
        # Each subtree comes with the number of tokens that it shares with the sequences outside it.
        subtrees = [(sorted(unit_index, key=trie.order.__getitem__), 0)]
        while subtrees:
            seq_ids, parent_depth = subtrees.pop()
            unit_indices = [unit_index[seq_id] for seq_id in seq_ids]
            consumers = [units[index] for index in dict.fromkeys(unit_indices)]
            if len(consumers) < 2:  # a single unit shares its prefixes within its own passes
                continue
            remaining = self.remaining_slices([seq_id for unit in consumers for seq_id in unit])
            num_tokens = count_new_tokens(remaining)
            if num_tokens <= budget:
                continue
            start, prefixes = self._cached.get(seq_ids[0], (0, ()))
            slices = full_slices(self.batch, seq_ids, self.limits.layout)
            # Ranks run in lockstep, and only a prefix of all their sequences is cached by each at the same
            # time. So a trunk ends with that prefix, if the prefix is worth a pass of its own.
            in_lockstep = self.limits.ranks == 1 or len(seq_ids) == len(unit_index)
            max_stem = self.limits.prefix_overhead if in_lockstep and self.limits.ranks > 1 else math.inf
            forks = _find_trunk(slices, unit_indices, start, num_tokens, budget, max_stem)
            # The end of the trunk stays uncached from where it fits into one microbatch with its consumers.
            stop = max(min(fork.depth, start + fork.num_tokens - budget) for fork in forks)
            # Tokens above `parent_depth` are computed for the neighbouring subtrees anyway.
            depths_above = [max(start, parent_depth), *(fork.depth for fork in forks)]
            saved = sum(
                (self._count_passes(fork, start) - 1) * (fork.depth - depth_above)
                for fork, depth_above in zip(forks, depths_above)
            )
            overhead = self.limits.prefix_overhead if in_lockstep else budget // 2
            cost = FORWARD_COST * (stop - start) + overhead
            branches = [(branch, fork.depth) for fork in forks for branch in fork.branches]
            branches.sort(key=lambda pair: pair[0].start)
            if forks[-1].depth - start >= budget or (saved > cost and self._is_worth_sharing(remaining)):
                stops = [max(start, min(depth, stop)) for branch, depth in branches for _ in branch]
                trunk = [
                    SequenceSlice(part.seq_id, start, min(max(start, part.new_start), end), end, prefixes)
                    for part, end in zip(slices, stops, strict=True)
                ]
                self.split_row(trunk)
            subtrees += [(seq_ids[branch.start : branch.stop], depth) for branch, depth in branches]

    def split_row(self, row: list[SequenceSlice], cache_last: bool = True) -> Microbatch:
        """Split a packed row into prefix microbatches within the token budget, and return the last one.

        Only the first microbatch may be under the budget. Without `cache_last` the last is not registered as
        a prefix, so that the caller can compute a loss after it.
        """
        assert self.limits.max_tokens
        ends = range(count_new_tokens(row), 0, -self.limits.max_tokens)[::-1]
        microbatches = [Microbatch(self.batch, self.limits.layout, []) for _ in ends]
        # Slices that read the same microbatches share one tuple of them, since a trunk can have thousands.
        extended: dict[tuple[int, int], tuple[Microbatch, ...]] = {}
        for part, spans in zip(row, _spans_by_chunk(row, ends)):
            prefixes = part.prefixes
            for index, span in spans.items():
                new_start = min(max(part.new_start, span.start), span.stop)
                piece = SequenceSlice(part.seq_id, span.start, new_start, span.stop, prefixes)
                microbatches[index].slices.append(piece)
                if cache_last or index < len(ends) - 1:
                    key = id(prefixes), index
                    if key not in extended:
                        extended[key] = (*prefixes, microbatches[index])
                    prefixes = extended[key]
                    self._cached[part.seq_id] = span.stop, prefixes
        self.microbatches += microbatches if cache_last else microbatches[:-1]
        return microbatches[-1]

    def cache_outputs(self, microbatch: Microbatch) -> None:
        """Register a microbatch of complete sequences as a prefix, since a later loss needs its outputs."""
        self.microbatches.append(microbatch)
        for part in microbatch.slices:
            self._cached[part.seq_id] = part.stop, (microbatch,)

    def _count_passes(self, fork: _Fork, start: int) -> int:
        """Estimate how many passes would each compute the tokens from `start` to the fork, if not cached."""
        stem = fork.depth - start
        room = max(1, (self.limits.max_tokens or 0) - stem)
        return min(fork.num_units, math.ceil((fork.num_tokens - stem) / room))

    def _is_worth_sharing(self, slices: list[SequenceSlice]) -> bool:
        """Return whether these slices gain from the key gathers that a cached prefix causes on a GPU.

        Slices that already read a cached prefix pay for those gathers anyway.
        """
        return bool(slices[0].prefixes) or self.limits.sharing_gain(slices) >= 0


def _find_trunk(
    slices: list[SequenceSlice], units: list[int], start: int, num_tokens: int, budget: int, max_stem: float
) -> list[_Fork]:
    """Return the forks of a subtree's trunk from the top down, while the tokens below exceed the budget.

    `slices` are two or more complete sequences in trie order, and `units` has the unit index of each. Their
    first `start` tokens are cached already, and `num_tokens` remain to be computed for these units. The trunk
    ends at its first fork if more than `max_stem` uncached tokens lead to that fork.
    """
    overlaps = np.array([part.new_start for part in slices])  # with the previous sequence
    cu_new_tokens = np.cumsum([0, *(part.stop - part.new_start for part in slices)])
    unit_indices = np.array(units)
    forks: list[_Fork] = []
    first, last, num_units = 0, len(slices), len(set(units))
    while True:
        depth = int(overlaps[first + 1 : last].min())
        cuts = np.array([first, *(first + 1 + np.flatnonzero(overlaps[first + 1 : last] == depth)), last])
        sizes = np.diff(cu_new_tokens[cuts]) + overlaps[cuts[:-1]] - depth  # each branch's, below the fork
        branches, main = [range(*ends) for ends in pairwise(cuts.tolist())], int(sizes.argmax())
        first, last = branches[main].start, branches[main].stop
        main_units = int(np.count_nonzero(np.bincount(unit_indices[first:last])))
        main_tokens = int(sizes[main]) + depth - start
        continues = (
            main_units > 1
            and main_tokens > budget
            and sizes[main] > MAIN_BRANCH_FRACTION * sizes.sum()
            and (bool(forks) or depth - start <= max_stem)
        )
        if continues:
            del branches[main]
        forks.append(_Fork(depth, num_tokens, num_units, branches))
        if not continues:
            return forks
        num_tokens, num_units = main_tokens, main_units


def _spans_by_chunk(row: list[SequenceSlice], ends: range) -> Iterator[dict[int, range]]:
    """For each slice of a row that is cut into chunks at `ends`, yield its token positions by chunk index."""
    offset, spans = 0, dict[int, range]()  # `offset` counts along the row
    for part in row:
        spans = {  # the tokens that this slice shares with the previous one
            index: range(span.start, min(span.stop, part.new_start))
            for index, span in spans.items()
            if part.start <= span.start < part.new_start
        }
        position = part.new_start
        while position < part.stop:
            index = bisect_right(ends, offset)
            count = min(ends[index] - offset, part.stop - position)
            spans[index] = range(spans[index].start if index in spans else position, position + count)
            offset, position = offset + count, position + count
        yield spans
