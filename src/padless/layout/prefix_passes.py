"""The trunk of a trie: the path from its root that most of its tokens lie below.

Rows that each extend the one before, such as the turns of one dialogue, make a long trunk with a fork every
few tokens. No stretch between two forks is worth a pass of its own, but the trunk as a whole is.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from padless.batch import Batch
from padless.layout.limits import FORWARD_COST, PlanLimits
from padless.layout.microbatch import Microbatch, SeqIds, SequenceSlice, count_new_tokens, full_slices
from padless.layout.trie import PrefixTrie

# The trunk goes on past a fork if one branch has this share of the tokens. So all other branches shrink
# geometrically, and planning visits each sequence only a logarithmic number of times.
MAIN_BRANCH = 0.75


class Fork(NamedTuple):
    depth: int  # how many tokens the sequences that reach it have in common
    tokens: int  # that are still to be computed for them, each common one counted once
    readers: int  # how many rows, pairs or episodes they belong to
    branches: list[range]  # the sequences that leave the trunk here, by their place in the trie's order


def trunk_of(
    parts: list[SequenceSlice], units: list[int], start: int, tokens: int, budget: int, long_stem: float
) -> list[Fork]:
    """Its forks from the root down, for as long as the sequences that reach them are over the budget.

    `parts` are at least two whole sequences in the trie's order, and `units` has the row, pair or episode of
    each. Their first `start` tokens are held already, and `tokens` are left to compute for these units.
    The trunk ends at its first fork if more than `long_stem` tokens lead to that.
    """
    overlaps = np.array([part.new_start for part in parts])  # with the sequence before
    added = np.cumsum([0, *(part.stop - part.new_start for part in parts)])
    unit_of = np.array(units)
    forks, first, last, readers = list[Fork](), 0, len(parts), len(set(units))
    while True:
        depth = int(overlaps[first + 1 : last].min())
        cuts = np.array([first, *(first + 1 + np.flatnonzero(overlaps[first + 1 : last] == depth)), last])
        sizes = np.diff(added[cuts]) + overlaps[cuts[:-1]] - depth  # of each branch, from the fork on
        branches, main = [range(*ends) for ends in pairwise(cuts.tolist())], int(sizes.argmax())
        first, last = branches[main].start, branches[main].stop
        next_readers = int(np.count_nonzero(np.bincount(unit_of[first:last])))
        next_tokens = int(sizes[main]) + depth - start
        goes_on = next_readers > 1 and next_tokens > budget and sizes[main] > MAIN_BRANCH * sizes.sum()
        goes_on &= bool(forks) or depth - start <= long_stem
        if goes_on:
            del branches[main]
        forks.append(Fork(depth, tokens, readers, branches))
        if not goes_on:
            return forks
        tokens, readers = next_tokens, next_readers


# MERGED: Which tokens are computed ahead of the sequences that start with them, and kept for those.


class PrefixPlanner:
    """One rank's held microbatches, and what they leave of each sequence."""

    def __init__(self, limits: PlanLimits, batch: Batch) -> None:
        self.limits, self.batch = limits, batch
        self.microbatches: list[Microbatch] = []  # each after those that it reads
        self._held: dict[int, tuple[int, tuple[Microbatch, ...]]] = {}  # how many tokens of each, and where

    def earlier(self, number: int) -> tuple[Microbatch, ...]:
        return self._held.get(number, (0, ()))[1]

    def held_tokens(self, number: int) -> int:
        return self._held.get(number, (0, ()))[0]

    def rest(self, numbers: SeqIds) -> list[SequenceSlice]:
        """What is left of these sequences, as one row that shares all it can. Some may be wholly held."""
        if not self._held:
            return full_slices(self.batch, numbers, self.limits.layout)
        by_source: dict[tuple[int, tuple[Microbatch, ...]], SeqIds] = {}
        for number in numbers:
            start, earlier = self._held.get(number, (0, ()))
            if start < len(self.batch.sequences[number].tokens):
                by_source.setdefault((start, earlier[-1:]), []).append(number)
        return [
            SequenceSlice(
                part.seq_id, start, max(start, part.new_start), part.stop, self.earlier(part.seq_id)
            )
            for (start, _), readers in by_source.items()
            for part in full_slices(self.batch, readers, self.limits.layout)
        ]

    def hold_common_starts(self, units: list[SeqIds]) -> None:
        """From the trie's root down, wherever what starts alike is too much for one pass.

        A whole trunk is held at once, in full passes, and each sequence reads it up to its own branch.
        """
        prefixes, budget = PrefixTrie.for_batch(self.batch), self.limits.max_tokens
        assert budget
        unit_of = {number: index for index, unit in enumerate(units) for number in unit}
        subtrees = [(sorted(unit_of, key=prefixes.place.__getitem__), 0)]
        while subtrees:
            numbers, outside = subtrees.pop()  # how many tokens they have in common with their neighbours too
            readers = [units[index] for index in dict.fromkeys(map(unit_of.__getitem__, numbers))]
            if len(readers) < 2:  # one unit alone shares within its own passes
                continue
            parts = self.rest([number for unit in readers for number in unit])
            if count_new_tokens(parts) <= budget:
                continue
            start, earlier = self._held.get(numbers[0], (0, ()))
            whole = full_slices(self.batch, numbers, self.limits.layout)
            # Ranks run in step, and only a start of all their sequences is held by each at the same time.
            # So that start is kept apart from what follows it, if it is worth a pass of its own.
            in_step = self.limits.ranks == 1 or len(numbers) == len(unit_of)
            long_stem = self.limits.cost_of_holding if in_step and self.limits.ranks > 1 else math.inf
            owners = [unit_of[number] for number in numbers]
            forks = trunk_of(whole, owners, start, count_new_tokens(parts), budget, long_stem)
            common = forks[-1].depth
            # The trunk's end stays with its readers, from where it fits beside them.
            stop = max(min(fork.depth, start + fork.tokens - budget) for fork in forks)
            # What the neighbours start with too is computed for them anyway.
            above = [max(start, outside), *(fork.depth for fork in forks)]
            saved = sum(
                (self._passes(fork, start) - 1) * (fork.depth - top) for fork, top in zip(forks, above)
            )
            cost = FORWARD_COST * (stop - start) + (self.limits.cost_of_holding if in_step else budget // 2)
            branches = [(branch, fork.depth) for fork in forks for branch in fork.branches]
            branches.sort(key=lambda each: each[0].start)
            if common - start >= budget or (saved > cost and self._may_copy(parts)):
                stops = [max(start, min(depth, stop)) for branch, depth in branches for _ in branch]
                self.cut(
                    [
                        SequenceSlice(part.seq_id, start, min(max(start, part.new_start), end), end, earlier)
                        for part, end in zip(whole, stops, strict=True)
                    ]
                )
            subtrees += [(numbers[branch.start : branch.stop], depth) for branch, depth in branches]

    def _passes(self, fork: Fork, start: int) -> int:
        """How many would compute the tokens from `start` to the fork, if those were not held."""
        stem = fork.depth - start
        room = max(1, (self.limits.max_tokens or 0) - stem)
        return min(fork.readers, math.ceil((fork.tokens - stem) / room))

    def _may_copy(self, parts: list[SequenceSlice]) -> bool:
        """On a GPU, reading anything that is held brings the copies of sharing with it."""
        return bool(parts[0].prefixes) or self.limits.gain(parts) >= 0

    def cut(self, row: list[SequenceSlice], hold_last: bool = True) -> Microbatch:
        """Holds a row in microbatches within the budget, and gives the last, which is the full one."""
        assert self.limits.max_tokens
        ends = range(count_new_tokens(row), 0, -self.limits.max_tokens)[::-1]
        microbatches = [Microbatch(self.batch, self.limits.layout, []) for _ in ends]
        # Parts that read the same microbatches share one tuple of them, since a trunk can have thousands.
        extended: dict[tuple[int, int], tuple[Microbatch, ...]] = {}
        for part, pieces in zip(row, _pieces(row, ends)):
            earlier = part.prefixes
            for index, span in pieces.items():
                own = min(max(part.new_start, span.start), span.stop)
                microbatches[index].slices.append(
                    SequenceSlice(part.seq_id, span.start, own, span.stop, earlier)
                )
                if hold_last or index < len(ends) - 1:
                    if (key := (id(earlier), index)) not in extended:
                        extended[key] = (*earlier, microbatches[index])
                    earlier = extended[key]
                    self._held[part.seq_id] = span.stop, earlier
        self.microbatches += microbatches if hold_last else microbatches[:-1]
        return microbatches[-1]

    def hold_whole(self, microbatch: Microbatch) -> None:
        """For its outputs alone, which a later microbatch's loss needs."""
        self.microbatches.append(microbatch)
        for part in microbatch.slices:
            self._held[part.seq_id] = part.stop, (microbatch,)


def _pieces(row: list[SequenceSlice], ends: range) -> Iterator[dict[int, range]]:
    """For each part, its positions in each piece of the row that it runs through."""
    place, pieces = 0, dict[int, range]()
    for part in row:
        pieces = {  # those that it shares with the part before
            index: range(span.start, min(span.stop, part.new_start))
            for index, span in pieces.items()
            if part.start <= span.start < part.new_start
        }
        position = part.new_start
        while position < part.stop:
            index = bisect_right(ends, place)
            count = min(ends[index] - place, part.stop - position)
            pieces[index] = range(pieces[index].start if index in pieces else position, position + count)
            place, position = place + count, position + count
        yield pieces
