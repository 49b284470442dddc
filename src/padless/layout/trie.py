"""The prefix tree (trie) of a batch, which tells how many leading tokens any two sequences have in common."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from padless.batch import Batch, Tokens
from padless.images.identity import image_runs, is_inside_image

# A shorter common prefix costs less to compute again than to attend to separately.
MIN_SHARED = 4

Members = TypeVar("Members", list[Any], range)


class PrefixTrie:
    """A prefix tree of token sequences, stored as their sorted order and the common prefixes of neighbours.

    Sorting by tokens (*trie order*) makes sequences with a common prefix adjacent. `order[seq_id]` is a
    sequence's index in that order.
    """

    def __init__(self, sequences: list[Tokens]) -> None:
        # Sorting by bytes is not sorting by token id, but it keeps common prefixes together just as well.
        keys = [tokens.tobytes() for tokens in sequences]
        seq_ids = sorted(range(len(keys)), key=keys.__getitem__)
        self.order = {seq_id: index for index, seq_id in enumerate(seq_ids)}
        self._overlaps = [_common_prefix_length(sequences[a], sequences[b]) for a, b in pairwise(seq_ids)]

    @classmethod
    def for_batch(cls, batch: Batch) -> "PrefixTrie":
        """Return the batch's prefix tree. It is built once, for all models that score the batch."""
        if batch not in _TRIES:
            _TRIES[batch] = cls([sequence.tokens for sequence in batch.sequences])
        return _TRIES[batch]

    def shared_length(self, a: int, b: int, min_length: int = MIN_SHARED) -> int:
        """Return the length of the common prefix of two different sequences, or 0 if below `min_length`."""
        first, last = sorted((self.order[a], self.order[b]))
        length = min(self._overlaps[first:last])
        return length if length >= min_length else 0

    def walk(self, seq_ids: Iterable[int], min_length: int = MIN_SHARED) -> Iterator[tuple[int, int]]:
        """Yield `(seq_id, length of the prefix shared with the previous sequence)`, sorted by tokens."""
        previous = None
        for seq_id in sorted(seq_ids, key=self.order.__getitem__):
            yield seq_id, 0 if previous is None else self.shared_length(previous, seq_id, min_length)
            previous = seq_id


_TRIES = WeakKeyDictionary[Batch, PrefixTrie]()


def _common_prefix_length(a: Tokens, b: Tokens) -> int:
    """Return how many leading tokens two sequences share.

    That never ends inside a run of image tokens, whose keys and values may depend on the rest of the run.
    """
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    first = int(differs.argmax())
    shared = first if differs[first] else length
    if is_inside_image(a, shared) or is_inside_image(b, shared):
        return image_runs(a[:shared])[-1].start
    return shared


def split_into_subtrees(members: Members, overlaps: list[int]) -> list[Members]:
    """Split sorted sequences into groups, by the first token that is not common to all of them.

    For example, `[ABC, ABD, AX]` gives `[ABC, ABD]` and `[AX]`. `overlaps[i]` is the length of the common
    prefix of `members[i]` and `members[i + 1]`.
    """
    depth = min(overlaps)
    cuts: list[int] = [index + 1 for index, overlap in enumerate(overlaps) if overlap == depth]
    return [members[start:stop] for start, stop in pairwise([0, *cuts, len(members)])]
