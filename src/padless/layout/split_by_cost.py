"""Splits one rank's sequences into microbatches of given compute costs, keeping shared prefixes together.

The input is a list of *units*, each one sample or preference pair, sorted so that common prefixes are
adjacent. Simply cutting that list would miss the wanted cost by up to one unit. So the few units around each
cut are tried on both sides of it, in every combination, and the best combination wins.
"""

import math
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from padless.layout.microbatch import SeqIds

# How many samples or preference pairs around a microbatch's end are tried on both sides of it. With fewer,
# target costs are missed, and more are slow to plan.
WINDOW = 8
# The penalty for each token that a microbatch leaves over beyond what the later ones can hold, since such
# tokens force an extra microbatch.
SHORTFALL_WEIGHT = 4


class Size(NamedTuple):
    """The token count and the estimated compute cost of some sequences.

    The token budget limits `tokens`. `cost` predicts time, and is the token count plus a term for attention.
    """

    tokens: int
    cost: int


ZERO = Size(0, 0)


class SizedUnit(NamedTuple):
    """The sequences of one sample or preference pair, with their token count and compute cost.

    These sequences must stay in one microbatch.
    """

    seq_ids: SeqIds
    size: Size  # if the unit shares nothing with other units
    shared: Size  # of the prefix that it has in common with the previous unit


class UnitSplitter:
    """Splits samples or preference pairs (`units`) into microbatches of at most `budget` tokens.

    `units` must be sorted by their tokens (`PrefixTrie.order`), so that common prefixes are adjacent.
    """

    def __init__(self, units: list[SizedUnit], budget: int) -> None:
        self.units, self.budget = units, budget
        self.size = _packed_size(units)
        # A new microbatch computes again the prefix that its first sequence shares with the one before. This
        # is the mean size of that prefix over all possible cuts.
        num_cuts = max(1, len(units) - 1)
        self._repeated = Size(
            tokens=sum(unit.shared.tokens for unit in units[1:]) // num_cuts,
            cost=sum(unit.shared.cost for unit in units[1:]) // num_cuts,
        )

    @property
    def min_microbatches(self) -> int:
        """The number of microbatches that the sequences need if every microbatch is full."""
        if not self.units:
            return 0
        repeated = self._repeated.tokens
        return math.ceil((self.size.tokens - repeated) / max(1, self.budget - repeated))

    def total_cost(self, num_microbatches: int) -> int:
        """Estimate the total compute cost of the sequences when they are split into this many microbatches.

        Each further microbatch computes again the prefix that it shares with the one before it.
        """
        return self.size.cost + (num_microbatches - 1) * self._repeated.cost

    def split(self, weights: list[float]) -> list[tuple[int, SeqIds]]:
        """Split the sequences into microbatches whose compute costs are proportional to `weights`.

        Returns each microbatch's cost and sequence ids. There are more microbatches than weights if the token
        budget requires it.
        """
        queue, remaining = list(self.units), self.size
        remaining_weights = list(accumulate(reversed(weights)))[::-1]
        microbatches: list[tuple[int, SeqIds]] = []
        while queue:
            index = len(microbatches)
            num_later = max(0, len(weights) - index - 1)
            if not num_later and remaining.tokens <= self.budget:
                taken, queue = queue, []
            else:
                fraction = weights[index] / remaining_weights[index] if num_later else 1
                target_cost = fraction * (remaining.cost + num_later * self._repeated.cost)
                min_tokens = remaining.tokens - num_later * (self.budget - self._repeated.tokens)
                taken, rest, stop = self._take_microbatch(queue, target_cost, min_tokens)
                before, after = _packed_size(queue[:stop]), _packed_size(rest)
                remaining = Size(
                    tokens=remaining.tokens - before.tokens + after.tokens,
                    cost=remaining.cost - before.cost + after.cost,
                )
                queue[:stop] = rest
            seq_ids = [seq_id for unit in taken for seq_id in unit.seq_ids]
            microbatches.append((_packed_size(taken).cost, seq_ids))
        return microbatches

    def _take_microbatch(
        self, queue: list[SizedUnit], target_cost: float, min_tokens: int
    ) -> tuple[list[SizedUnit], list[SizedUnit], int]:
        """Choose the next microbatch's samples or preference pairs from the front of `queue`.

        Returns `(taken, rest, stop)`: the items of `queue[:stop]` that were chosen, and those that were not.
        The microbatch should cost `target_cost`, and have at least `min_tokens` so that the later
        microbatches can hold what remains.
        """
        cut = self._find_plain_cut(queue, target_cost)
        # Always take the first sample or pair, or one that is hard to fit would be put off to the end.
        start = max(1, min(cut - WINDOW // 2, len(queue) - WINDOW))
        stop = min(start + WINDOW, len(queue))
        # All of `queue[:start]` is taken, and `queue[stop]` is not. Both are added at the window's ends,
        # because the samples or pairs inside may share a prefix with them.
        preceding = SizedUnit([], _packed_size(queue[:start]), ZERO)
        following = queue[stop] if stop < len(queue) else SizedUnit([], ZERO, ZERO)
        window = [preceding, *queue[start:stop], following]

        tables = _build_division_tables(len(window))
        added = _added_sizes(window, tables.is_later)
        taken_tokens, taken_cost = added.take(tables.taken_pairs, axis=1).sum(axis=1)
        rest_cost = added[1].take(tables.rest_pairs).sum(axis=0)
        miss = abs(taken_cost - target_cost) + SHORTFALL_WEIGHT * np.maximum(min_tokens - taken_tokens, 0)
        work = taken_cost + rest_cost  # rises with each prefix that the division repeats
        is_taken = tables.is_taken[np.where(taken_tokens <= self.budget, miss + work, np.inf).argmin()]

        taken = queue[:start] + _select_units(window, is_taken)[1:]
        rest = _select_units(window, ~is_taken)
        if following.seq_ids:
            return taken, rest, stop + 1
        return taken, rest[:-1], stop

    def _find_plain_cut(self, queue: list[SizedUnit], target_cost: float) -> int:
        """Return how many samples or preference pairs from the front of `queue` overfill one microbatch.

        That is the fewest that exceed `target_cost` or the token budget, or else all of `queue`.
        """
        cut = tokens = cost = 0
        while cut < len(queue) and cost <= target_cost and tokens <= self.budget:
            shared = queue[cut].shared if cut else ZERO
            tokens += queue[cut].size.tokens - shared.tokens
            cost += queue[cut].size.cost - shared.cost
            cut += 1
        return cut


def _packed_size(units: list[SizedUnit]) -> Size:
    """Return the token count and compute cost of one microbatch that holds all these samples or pairs.

    A prefix that several of them share is counted once.
    """
    tokens, cost = units[0].shared if units else ZERO  # the first unit has no predecessor to share with
    for _, size, shared in units:
        tokens += size.tokens - shared.tokens
        cost += size.cost - shared.cost
    return Size(tokens, cost)


def _select_units(units: list[SizedUnit], mask: NDArray[np.bool_]) -> list[SizedUnit]:
    """Return the samples or preference pairs that `mask` selects, with their `shared` fields updated.

    `shared` measures the prefix that an item has in common with the previous item in the list, so it changes
    when the previous item is removed.
    """
    indices = mask.nonzero()[0].tolist()
    selected = [units[indices[0]]]
    for previous, index in pairwise(indices):
        # In sorted order, the common prefix of two items is the shortest between any neighbours in between.
        shared = min(unit.shared for unit in units[previous + 1 : index + 1])
        selected.append(SizedUnit(units[index].seq_ids, units[index].size, shared))
    return selected


def _added_sizes(units: list[SizedUnit], is_later: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Tabulate the tokens and compute cost that each of n samples or preference pairs adds to a microbatch.

    What an item adds depends on the previous item in the microbatch, since the two may share a prefix. In the
    `[2, n * n + 1]` result, column `a * n + b` is what item b adds after item a, or as the first item if
    `a == b`. The last column is zero.
    """
    values = np.array([(*unit.size, *unit.shared) for unit in units]).T[:, None]  # [4, 1, n]
    sizes, shared_with_previous = values[:2], values[2:]
    shared = np.minimum.accumulate(np.where(is_later, shared_with_previous, np.iinfo(np.int64).max), axis=2)
    added = np.zeros((2, is_later.size + 1), np.int64)
    added[:, :-1] = np.where(is_later, sizes - shared, sizes).reshape(2, -1)
    return added


class _DivisionTables(NamedTuple):
    """Every way to choose which of n samples or preference pairs go into the next microbatch.

    The first of the n is always taken, and the last never. `taken_pairs` and `rest_pairs` are column indices
    into the table from `_added_sizes`, so indexing and summing that table gives the token counts and compute
    costs of all choices at once.
    """

    is_taken: NDArray[np.bool_]  # [divisions, n]
    taken_pairs: NDArray[np.int64]  # [n, divisions]
    rest_pairs: NDArray[np.int64]  # [n, divisions]
    is_later: NDArray[np.bool_]  # [n, n]: at [a, b], whether unit b comes after unit a


@cache
def _build_division_tables(num_units: int) -> _DivisionTables:
    def pair_columns(mask: list[bool]) -> list[int]:
        columns, previous = [-1] * num_units, None  # a unit that is no member gets the column of zeros
        for index, is_member in enumerate(mask):
            if is_member:
                columns[index] = (index if previous is None else previous) * num_units + index
                previous = index
        return columns

    num_free = num_units - 2
    masks = [
        [True, *(bool(bits >> index & 1) for index in range(num_free)), False] for bits in range(2**num_free)
    ]
    indices = np.arange(num_units)
    return _DivisionTables(
        is_taken=np.array(masks),
        taken_pairs=np.array([pair_columns(mask) for mask in masks]).T.copy(),
        rest_pairs=np.array([pair_columns([not is_taken for is_taken in mask]) for mask in masks]).T.copy(),
        is_later=indices > indices[:, None],
    )
