"""Which starts a set of sequences have in common."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from padless.batch import Batch

# A shorter common start costs less to compute again than to attend to separately.
MIN_SHARED = 4


class PrefixTrie:
    """A trie, kept as the sequences' lexicographic order and the overlap of each with the one before."""

    def __init__(self, sequences: list[NDArray[np.int32]]) -> None:
        # Any order of the bytes keeps sequences with a common start next to each other.
        keys = [tokens.tobytes() for tokens in sequences]
        order = sorted(range(len(keys)), key=keys.__getitem__)
        self.place = dict(zip(order, range(len(order))))
        self._overlaps = [_overlap(sequences[a], sequences[b]) for a, b in pairwise(order)]

    @classmethod
    def for_batch(cls, batch: Batch) -> "PrefixTrie":
        if batch not in _KNOWN:
            _KNOWN[batch] = cls([sequence.tokens for sequence in batch.sequences])
        return _KNOWN[batch]

    def common(self, a: int, b: int, least: int = MIN_SHARED) -> int:
        """How many tokens two different sequences both start with, or 0 if that is under `least`."""
        first, last = sorted((self.place[a], self.place[b]))
        common = min(self._overlaps[first:last])
        return common if common >= least else 0

    def walk(self, numbers: Iterable[int], least: int = MIN_SHARED) -> Iterator[tuple[int, int]]:
        """Each sequence in trie order, with how many tokens it takes over from the one before."""
        before = None
        for number in sorted(numbers, key=self.place.__getitem__):
            yield number, 0 if before is None else self.common(before, number, least)
            before = number


_KNOWN = WeakKeyDictionary[Batch, PrefixTrie]()  # a batch is planned for each model that scores it


def _overlap(a: NDArray[np.int32], b: NDArray[np.int32]) -> int:
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    first = int(differs.argmax())
    return first if differs[first] else length


Members = TypeVar("Members", list[Any], range)


def split_into_subtrees(members: Members, overlaps: list[int]) -> list[Members]:
    """`overlaps` are those of neighbours. Gives the subtrees below the first place where any two differ."""
    weakest = min(overlaps)
    cuts: list[int] = [index + 1 for index, overlap in enumerate(overlaps) if overlap == weakest]
    return [members[start:stop] for start, stop in pairwise([0, *cuts, len(members)])]
