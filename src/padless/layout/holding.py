"""Which tokens are computed ahead of the sequences that start with them, and kept for those."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, TypeVar

from padless.batch import Batch
from padless.layout.limits import FORWARD, Limits
from padless.layout.microbatch import Microbatch, Numbers, Part, own_tokens, whole_parts
from padless.layout.prefixes import Prefixes
from padless.layout.trunk import Fork, trunk_of

Members = TypeVar("Members", list[Any], range)


class Holding:
    """One rank's held microbatches, and what they leave of each sequence."""

    def __init__(self, limits: Limits, batch: Batch) -> None:
        self.limits, self.batch = limits, batch
        self.microbatches: list[Microbatch] = []  # each after those that it reads
        self._held: dict[int, tuple[int, tuple[Microbatch, ...]]] = {}  # how many tokens of each, and where

    def earlier(self, number: int) -> tuple[Microbatch, ...]:
        return self._held.get(number, (0, ()))[1]

    def held_tokens(self, number: int) -> int:
        return self._held.get(number, (0, ()))[0]

    def rest(self, numbers: Numbers) -> list[Part]:
        """What is left of these sequences, as one row that shares all it can. Some may be wholly held."""
        if not self._held:
            return whole_parts(self.batch, numbers, self.limits.layout)
        by_source: dict[tuple[int, tuple[Microbatch, ...]], Numbers] = {}
        for number in numbers:
            start, earlier = self._held.get(number, (0, ()))
            if start < len(self.batch.sequences[number].tokens):
                by_source.setdefault((start, earlier[-1:]), []).append(number)
        return [
            Part(part.number, start, max(start, part.own), part.stop, self.earlier(part.number))
            for (start, _), readers in by_source.items()
            for part in whole_parts(self.batch, readers, self.limits.layout)
        ]

    def hold_common_starts(self, units: list[Numbers]) -> None:
        """From the trie's root down, wherever what starts alike is too much for one pass.

        A whole trunk is held at once, in full passes, and each sequence reads it up to its own branch.
        """
        prefixes, budget = Prefixes.of(self.batch), self.limits.max_tokens
        assert budget
        unit_of = {number: index for index, unit in enumerate(units) for number in unit}
        subtrees = [(sorted(unit_of, key=prefixes.place.__getitem__), 0)]
        while subtrees:
            numbers, outside = subtrees.pop()  # how many tokens they have in common with their neighbours too
            readers = [units[index] for index in dict.fromkeys(map(unit_of.__getitem__, numbers))]
            if len(readers) < 2:  # one unit alone shares within its own passes
                continue
            parts = self.rest([number for unit in readers for number in unit])
            if own_tokens(parts) <= budget:
                continue
            start, earlier = self._held.get(numbers[0], (0, ()))
            whole = whole_parts(self.batch, numbers, self.limits.layout)
            # Ranks run in step, and only a start of all their sequences is held by each at the same time.
            # So that start is kept apart from what follows it, if it is worth a pass of its own.
            in_step = self.limits.ranks == 1 or len(numbers) == len(unit_of)
            long_stem = self.limits.cost_of_holding if in_step and self.limits.ranks > 1 else math.inf
            owners = [unit_of[number] for number in numbers]
            forks = trunk_of(whole, owners, start, own_tokens(parts), budget, long_stem)
            common = forks[-1].depth
            # The trunk's end stays with its readers, from where it fits beside them.
            stop = max(min(fork.depth, start + fork.tokens - budget) for fork in forks)
            # What the neighbours start with too is computed for them anyway.
            above = [max(start, outside), *(fork.depth for fork in forks)]
            saved = sum(
                (self._passes(fork, start) - 1) * (fork.depth - top) for fork, top in zip(forks, above)
            )
            cost = FORWARD * (stop - start) + (self.limits.cost_of_holding if in_step else budget // 2)
            branches = [(branch, fork.depth) for fork in forks for branch in fork.branches]
            branches.sort(key=lambda each: each[0].start)
            if common - start >= budget or (saved > cost and self._may_copy(parts)):
                stops = [max(start, min(depth, stop)) for branch, depth in branches for _ in branch]
                self.cut(
                    [
                        Part(part.number, start, min(max(start, part.own), end), end, earlier)
                        for part, end in zip(whole, stops, strict=True)
                    ]
                )
            subtrees += [(numbers[branch.start : branch.stop], depth) for branch, depth in branches]

    def _passes(self, fork: Fork, start: int) -> int:
        """How many would compute the tokens from `start` to the fork, if those were not held."""
        stem = fork.depth - start
        room = max(1, (self.limits.max_tokens or 0) - stem)
        return min(fork.readers, math.ceil((fork.tokens - stem) / room))

    def _may_copy(self, parts: list[Part]) -> bool:
        """On a GPU, reading anything that is held brings the copies of sharing with it."""
        return bool(parts[0].earlier) or self.limits.gain(parts) >= 0

    def cut(self, row: list[Part], hold_last: bool = True) -> Microbatch:
        """Holds a row in microbatches within the budget, and gives the last, which is the full one."""
        assert self.limits.max_tokens
        ends = range(own_tokens(row), 0, -self.limits.max_tokens)[::-1]
        microbatches = [Microbatch(self.batch, self.limits.layout, []) for _ in ends]
        # Parts that read the same microbatches share one tuple of them, since a trunk can have thousands.
        extended: dict[tuple[int, int], tuple[Microbatch, ...]] = {}
        for part, pieces in zip(row, _pieces(row, ends)):
            earlier = part.earlier
            for index, span in pieces.items():
                own = min(max(part.own, span.start), span.stop)
                microbatches[index].parts.append(Part(part.number, span.start, own, span.stop, earlier))
                if hold_last or index < len(ends) - 1:
                    if (key := (id(earlier), index)) not in extended:
                        extended[key] = (*earlier, microbatches[index])
                    earlier = extended[key]
                    self._held[part.number] = span.stop, earlier
        self.microbatches += microbatches if hold_last else microbatches[:-1]
        return microbatches[-1]

    def hold_whole(self, microbatch: Microbatch) -> None:
        """For its outputs alone, which a later microbatch's loss needs."""
        self.microbatches.append(microbatch)
        for part in microbatch.parts:
            self._held[part.number] = part.stop, (microbatch,)


def _pieces(row: list[Part], ends: range) -> Iterator[dict[int, range]]:
    """For each part, its positions in each piece of the row that it runs through."""
    place, pieces = 0, dict[int, range]()
    for part in row:
        pieces = {  # those that it shares with the part before
            index: range(span.start, min(span.stop, part.own))
            for index, span in pieces.items()
            if part.start <= span.start < part.own
        }
        position = part.own
        while position < part.stop:
            index = bisect_right(ends, place)
            count = min(ends[index] - place, part.stop - position)
            pieces[index] = range(pieces[index].start if index in pieces else position, position + count)
            place, position = place + count, position + count
        yield pieces


def split_at_weakest(members: Members, overlaps: list[int]) -> list[Members]:
    """`overlaps` are those of neighbours. Gives the subtrees below the first place where any two differ."""
    weakest = min(overlaps)
    cuts: list[int] = [index + 1 for index, overlap in enumerate(overlaps) if overlap == weakest]
    return [members[start:stop] for start, stop in pairwise([0, *cuts, len(members)])]
