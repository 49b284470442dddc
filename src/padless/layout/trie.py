"""The prefix trie of a batch, which tells how many leading tokens any two sequences have in common."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from padless.batch import Batch, Tokens

# A shorter common prefix costs less to compute again than to attend to separately.
MIN_SHARED = 4

Members = TypeVar("Members", list[Any], range)


class PrefixTrie:
    """A trie of token sequences, stored as their sorted order and each one's overlap with its predecessor.

    In that order, the *trie order*, sequences with a common prefix are neighbours. `order[seq_id]` is a
    sequence's index in it.
    """

    def __init__(self, sequences: list[Tokens]) -> None:
        # Sorting by bytes is not sorting by token id, but it keeps common prefixes together just as well.
        keys = [tokens.tobytes() for tokens in sequences]
        seq_ids = sorted(range(len(keys)), key=keys.__getitem__)
        self.order = {seq_id: index for index, seq_id in enumerate(seq_ids)}
        self._overlaps = [_common_prefix_length(sequences[a], sequences[b]) for a, b in pairwise(seq_ids)]

    @classmethod
    def for_batch(cls, batch: Batch) -> "PrefixTrie":
        """Return the batch's trie. It is cached, since a batch is planned for each model that scores it."""
        if batch not in _TRIES:
            _TRIES[batch] = cls([sequence.tokens for sequence in batch.sequences])
        return _TRIES[batch]

    def shared_length(self, a: int, b: int, min_length: int = MIN_SHARED) -> int:
        """Return the length of the common prefix of two different sequences, or 0 if below `min_length`."""
        first, last = sorted((self.order[a], self.order[b]))
        length = min(self._overlaps[first:last])
        return length if length >= min_length else 0

    def walk(self, seq_ids: Iterable[int], min_length: int = MIN_SHARED) -> Iterator[tuple[int, int]]:
        """Yield each sequence id in trie order, with the number of tokens shared with the previous one."""
        previous = None
        for seq_id in sorted(seq_ids, key=self.order.__getitem__):
            yield seq_id, 0 if previous is None else self.shared_length(previous, seq_id, min_length)
            previous = seq_id


_TRIES = WeakKeyDictionary[Batch, PrefixTrie]()


def _common_prefix_length(a: Tokens, b: Tokens) -> int:
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    first = int(differs.argmax())
    return first if differs[first] else length


def split_into_subtrees(members: Members, overlaps: list[int]) -> list[Members]:
    """Split sequences that are in trie order into the subtrees below their first branching point.

    `overlaps[i]` is the length of the common prefix of `members[i]` and `members[i + 1]`.
    """
    depth = min(overlaps)
    cuts: list[int] = [index + 1 for index, overlap in enumerate(overlaps) if overlap == depth]
    return [members[start:stop] for start, stop in pairwise([0, *cuts, len(members)])]
