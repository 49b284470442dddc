"""Which starts a set of sequences have in common."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

# A shorter common start costs less to compute again than to attend to separately.
MIN_SHARED = 4


class Prefixes:
    """A trie, kept as the sequences' lexicographic order and the overlap of each with the one before."""

    def __init__(self, sequences: list[NDArray[np.int32]]) -> None:
        # Any order of the bytes keeps sequences with a common start next to each other.
        keys = [tokens.tobytes() for tokens in sequences]
        order = sorted(range(len(keys)), key=keys.__getitem__)
        self.place = dict(zip(order, range(len(order))))
        self._overlaps = [_overlap(sequences[a], sequences[b]) for a, b in pairwise(order)]

    def walk(self, numbers: Iterable[int]) -> Iterator[tuple[int, int]]:
        """Each sequence in trie order, with how many tokens it takes over from the one before."""
        before = None
        for number in sorted(numbers, key=self.place.__getitem__):
            place = self.place[number]
            yield number, 0 if before is None else min(self._overlaps[before:place])
            before = place


def _overlap(a: NDArray[np.int32], b: NDArray[np.int32]) -> int:
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    first = int(differs.argmax())
    common = first if differs[first] else length
    return common if common >= MIN_SHARED else 0
