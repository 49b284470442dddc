"""Which tokens are computed ahead of the sequences that start with them, and kept for those."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise
from typing import TypeVar

from padless.batch import Batch
from padless.layout.limits import FORWARD, Limits
from padless.layout.microbatch import Microbatch, Numbers, Part, own_tokens, whole_parts
from padless.layout.prefixes import Prefixes

T = TypeVar("T")


class Holding:
    """One rank's held microbatches, and what they leave of each sequence."""

    def __init__(self, limits: Limits, batch: Batch) -> None:
        self.limits, self.batch = limits, batch
        self.microbatches: list[Microbatch] = []  # each after those that it reads
        self._held: dict[int, tuple[int, tuple[Microbatch, ...]]] = {}  # how many tokens of each, and where

    def earlier(self, number: int) -> tuple[Microbatch, ...]:
        return self._held.get(number, (0, ()))[1]

    def rest(self, numbers: Numbers) -> list[Part]:
        """What is left of these sequences, as one row that shares all it can."""
        if not self._held:
            return whole_parts(self.batch, numbers, self.limits.layout)
        by_source: dict[tuple[int, tuple[Microbatch, ...]], Numbers] = {}
        for number in numbers:
            by_source.setdefault(self._held.get(number, (0, ())), []).append(number)
        return [
            Part(part.number, start, max(start, part.own), part.stop, earlier)
            for (start, earlier), readers in by_source.items()
            for part in whole_parts(self.batch, readers, self.limits.layout)
        ]

    def hold_common_starts(self, units: list[Numbers]) -> None:
        """From the trie's root down, wherever what starts alike is too much for one pass."""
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
            if (excess := own_tokens(parts) - budget) <= 0:
                continue
            overlaps = [prefixes.common(*pair) for pair in pairwise(numbers)]
            stem = self.rest(numbers)
            # Each sequence keeps a token for the pass that takes its loss.
            start, common = stem[0].start, min(*overlaps, *(part.stop - 1 for part in stem))
            stop = min(common, start + excess)  # a stem's end stays with its readers if it fits there
            # What the neighbours start with too is computed for them anyway.
            saved = (self._passes(parts, len(readers), common - start) - 1) * (common - max(start, outside))
            # Ranks run in step, and only a start of all their sequences is held by each at the same time.
            in_step = self.limits.ranks == 1 or len(numbers) == len(unit_of)
            cost = FORWARD * (stop - start) + (self.limits.cost_of_holding if in_step else budget // 2)
            if common - start >= budget or (saved > cost and self._may_copy(parts)):
                self.cut([part._replace(own=min(part.own, stop), stop=stop) for part in stem])
            subtrees += [(subtree, min(overlaps)) for subtree in split_at_weakest(numbers, overlaps)]

    def _passes(self, parts: list[Part], readers: int, stem: int) -> int:
        """How many would compute a stem of this length, if it were not held."""
        room = max(1, (self.limits.max_tokens or 0) - stem)
        return min(readers, math.ceil((own_tokens(parts) - stem) / room))

    def _may_copy(self, parts: list[Part]) -> bool:
        """On a GPU, reading anything that is held brings the copies of sharing with it."""
        return bool(parts[0].earlier) or self.limits.gain(parts) >= 0

    def cut(self, row: list[Part], hold_last: bool = True) -> Microbatch:
        """Holds a row in microbatches within the budget, and gives the last, which is the full one."""
        assert self.limits.max_tokens
        ends = range(own_tokens(row), 0, -self.limits.max_tokens)[::-1]
        microbatches = [Microbatch(self.batch, self.limits.layout, []) for _ in ends]
        for part, pieces in zip(row, _pieces(row, ends)):
            earlier = part.earlier
            for index, span in pieces.items():
                own = min(max(part.own, span.start), span.stop)
                microbatches[index].parts.append(Part(part.number, span.start, own, span.stop, earlier))
                if hold_last or index < len(ends) - 1:
                    earlier = (*earlier, microbatches[index])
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


def split_at_weakest(members: list[T], overlaps: list[int]) -> list[list[T]]:
    """`overlaps` are those of neighbours. Gives the subtrees below the first place where any two differ."""
    weakest = min(overlaps)
    cuts = [index + 1 for index, overlap in enumerate(overlaps) if overlap == weakest]
    return [members[start:stop] for start, stop in pairwise([0, *cuts, len(members)])]
