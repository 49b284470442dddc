"""Splits a rank's sequences into microbatches of chosen sizes, and keeps shared prefixes together."""

import math
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from padless.layout.microbatch import SeqIds

# Every subset of this many units around a cut is tried. Fewer miss the sizes, and more are slow.
WINDOW = 8
# Leaving later microbatches more tokens than they can hold adds a pass, so it weighs more than a missed size.
SHORTFALL = 4


class Size(NamedTuple):
    """The budget limits tokens, but time follows cost, which counts attention too."""

    tokens: int
    cost: int


NOTHING = Size(0, 0)


class SizedUnit(NamedTuple):
    """Sequences that must be in one microbatch: a row, a pair or an episode."""

    numbers: SeqIds
    size: Size  # if it shares nothing
    shared: Size  # the prefix that it has in common with the unit before it


class UnitSplitter:
    """`units` are sorted by their tokens, so that those with a common prefix are neighbours."""

    def __init__(self, units: list[SizedUnit], budget: int) -> None:
        self.units, self.budget = units, budget
        self.size = _together(units)
        # A cut falls between any two units, and the prefix that they share is then computed twice.
        cuts = max(1, len(units) - 1)
        self._repeated = Size(*(sum(unit.shared[i] for unit in units[1:]) // cuts for i in range(2)))

    @property
    def fewest(self) -> int:
        """How many microbatches it takes, if all are full."""
        again = self._repeated.tokens
        return math.ceil((self.size.tokens - again) / max(1, self.budget - again)) if self.units else 0

    def cost_in(self, count: int) -> int:
        """The expected cost of this many microbatches together."""
        return self.size.cost + (count - 1) * self._repeated.cost

    def split(self, shares: list[float]) -> list[tuple[int, SeqIds]]:
        """Each microbatch's cost and sequences. Costs follow `shares`; more are added if the budget asks."""
        queue, left = list(self.units), self.size
        shares_left = list(accumulate(reversed(shares)))[::-1]
        microbatches: list[tuple[int, SeqIds]] = []
        while queue:
            index = len(microbatches)
            later = max(0, len(shares) - index - 1)
            share = shares[index] / shares_left[index] if later else 1
            target = share * (left.cost + later * self._repeated.cost)
            if not later and left.tokens <= self.budget:
                taken, queue = queue, []
            else:
                least = left.tokens - later * (self.budget - self._repeated.tokens)
                taken, rest, stop = self._choose(queue, target, least)
                before, after = _together(queue[:stop]), _together(rest)
                left = Size(left.tokens - before.tokens + after.tokens, left.cost - before.cost + after.cost)
                queue[:stop] = rest
            microbatches.append((_together(taken).cost, [n for unit in taken for n in unit.numbers]))
        return microbatches

    def _choose(
        self, queue: list[SizedUnit], target: float, least: int
    ) -> tuple[list[SizedUnit], list[SizedUnit], int]:
        """Divides `queue[:stop]` into the next microbatch and the rest. Returns those two, and `stop`.

        The microbatch should cost `target`, and have `least` tokens so that later ones have room.
        """
        cut = tokens = cost = 0
        while cut < len(queue) and cost <= target and tokens <= self.budget:
            shared = queue[cut].shared if cut else NOTHING
            tokens += queue[cut].size.tokens - shared.tokens
            cost += queue[cut].size.cost - shared.cost
            cut += 1
        # The first unit is always taken, or one that is hard to place would be put off to the end.
        start = max(1, min(cut - WINDOW // 2, len(queue) - WINDOW))
        stop = min(start + WINDOW, len(queue))
        # The units on both sides of the window go in and stay out, and each may share with those in it.
        following = queue[stop] if stop < len(queue) else SizedUnit([], NOTHING, NOTHING)
        window = [SizedUnit([], _together(queue[:start]), NOTHING), *queue[start:stop], following]
        chosen, ((tokens_in, cost_in), (_, cost_out)) = _all_divisions(window)

        miss = abs(cost_in - target) + SHORTFALL * np.maximum(least - tokens_in, 0)
        work = cost_in + cost_out  # rises with each prefix that the division repeats
        best = chosen[np.where(tokens_in <= self.budget, miss + work, np.inf).argmin()].tolist()
        taken = queue[:start] + _subset(window, best)[1:]
        rest = _subset(window, [not each for each in best])
        return (taken, rest, stop + 1) if following.numbers else (taken, rest[:-1], stop)


def _together(units: list[SizedUnit]) -> Size:
    """Of one microbatch with all these units."""
    tokens, cost = units[0].shared if units else NOTHING
    for _, size, shared in units:
        tokens += size.tokens - shared.tokens
        cost += size.cost - shared.cost
    return Size(tokens, cost)


def _subset(units: list[SizedUnit], chosen: list[bool]) -> list[SizedUnit]:
    """Two units share the shortest of the prefixes that the neighbours between them share."""
    places = [place for place, is_chosen in enumerate(chosen) if is_chosen]
    return [units[places[0]]] + [
        SizedUnit(*units[b][:2], min(unit.shared for unit in units[a + 1 : b + 1]))
        for a, b in pairwise(places)
    ]


def _all_divisions(units: list[SizedUnit]) -> tuple[NDArray[np.bool_], NDArray[np.int64]]:
    """Every subset with the first unit and without the last, and its sizes: `[in or out, Size, subset]`."""
    chosen, pairs, is_later = _subsets(len(units))
    values = np.array([unit.size + unit.shared for unit in units]).T[:, None]
    # What unit b adds after unit a is at [a, b]. The diagonal has what it adds as a microbatch's first.
    shared = np.minimum.accumulate(np.where(is_later, values[2:], np.iinfo(np.int64).max), axis=2)
    added = np.zeros((2, is_later.size + 1), np.int64)
    added[:, :-1] = (values[:2] - shared * is_later).reshape(2, -1)
    return chosen, added.take(pairs, axis=1).sum(axis=2).swapaxes(0, 1)


@cache
def _subsets(count: int) -> tuple[NDArray[np.bool_], NDArray[np.int64], NDArray[np.bool_]]:
    """The tables that `_all_divisions` needs for this many units.

    They are the subsets; for each unit in a subset or its complement, the flat index of [the member before
    it, itself], or -1 if it is no member; and whether b comes after a.
    """
    places = np.arange(count)
    chosen = (2 * np.arange(2 ** (count - 2))[:, None] + 1 >> places & 1).astype(bool)
    members = np.stack([chosen.T, ~chosen.T])
    latest = np.maximum.accumulate(np.where(members, places[:, None], -1), axis=1)
    before = np.concatenate([np.full_like(latest[:, :1], -1), latest[:, :-1]], axis=1)
    before = np.where(before < 0, places[:, None], before)
    return chosen, np.where(members, before * count + places[:, None], -1), places > places[:, None]
