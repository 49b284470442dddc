"""The trunk of a trie: the path from its root that most of its tokens lie below.

Rows that each extend the one before, such as the turns of one dialogue, make a long trunk with a fork every
few tokens. No stretch between two forks is worth a pass of its own, but the trunk as a whole is.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from padless.layout.microbatch import Part

# The trunk goes on past a fork if one branch has this share of the tokens. So all other branches shrink
# geometrically, and planning visits each sequence only a logarithmic number of times.
MAIN_BRANCH = 0.75


class Fork(NamedTuple):
    depth: int  # how many tokens the sequences that reach it have in common
    tokens: int  # that are still to be computed for them, each common one counted once
    readers: int  # how many rows, pairs or episodes they belong to
    branches: list[range]  # the sequences that leave the trunk here, by their place in the trie's order


def trunk_of(
    parts: list[Part], units: list[int], start: int, tokens: int, budget: int, long_stem: float
) -> list[Fork]:
    """Its forks from the root down, for as long as the sequences that reach them are over the budget.

    `parts` are at least two whole sequences in the trie's order, and `units` has the row, pair or episode of
    each. Their first `start` tokens are held already, and `tokens` are left to compute for these units.
    The trunk ends at its first fork if more than `long_stem` tokens lead to that.
    """
    overlaps = np.array([part.own for part in parts])  # with the sequence before
    added = np.cumsum([0, *(part.stop - part.own for part in parts)])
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
