"""Which queries and keys of a packed row go into each call of FlashAttention's variable-length kernel.

A long shared prefix is read once by all the queries that follow it, in a call that is not causal. The causal
call has each segment's own keys. A short prefix is copied in front of those for each reader, because
merging a second call's result would move more bytes than the copies do.
"""

from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from padless.kernels.sdpa_attention import group_segments
from padless.layout.inputs import upload
from padless.layout.microbatch import Segment
from padless.layout.trie import split_into_subtrees

# Counted in copied keys: what a further call costs for each of its queries, and for its launches.
COPIES_A_QUERY, COPIES_A_CALL = 3, 512

Spans = tuple[range, ...]


class RowIndex:
    """Some rows of a `[tokens, heads, dim]` tensor, in order. A row may come more than once."""

    def __init__(self, spans: Iterable[range], device: torch.device) -> None:
        self._spans, self._device = [span for span in spans if span], device
        adjoin = all(a.stop == b.start for a, b in pairwise(self._spans))
        self.span = slice(self._spans[0].start, self._spans[-1].stop) if adjoin else None

    def of(self, tensor: Tensor) -> Tensor:
        """A view where the rows lie together."""
        return tensor[self.span] if self.span else tensor.index_select(0, self._index)

    def put(self, tensor: Tensor, rows: Tensor) -> None:
        """Writes back what `of` gave and the caller has changed in place."""
        if not self.span:
            tensor.index_copy_(0, self._index, rows)

    def add(self, total: Tensor | None, rows: Tensor, length: int, dtype: torch.dtype) -> Tensor:
        """The gradient of `of`. It is added to `total`, or else starts one of that length and dtype."""
        if not self._is_ascending:
            rows = self._copies.summed(rows.flatten(1)).view(-1, *rows.shape[1:])
        if total is None and len(rows) == length:
            return rows.to(dtype)
        total = rows.new_zeros(length, *rows.shape[1:], dtype=dtype) if total is None else total
        if self.span:
            total[self.span].add_(rows)
            return total
        return total.index_add_(0, self._index if self._is_ascending else self._copies.places, rows.to(dtype))

    @cached_property
    def _places(self) -> np.ndarray:
        return np.concatenate([np.arange(span.start, span.stop) for span in self._spans])

    @cached_property
    def _index(self) -> Tensor:
        return upload(self._places, self._device)

    @cached_property
    def _is_ascending(self) -> bool:
        return all(a.stop <= b.start for a, b in pairwise(self._spans))

    @cached_property
    def _copies(self) -> "DuplicateRows":
        return DuplicateRows(self._places, self._device)


class DuplicateRows:
    """Adds up the gradients of a row's copies, and rounds each sum once.

    `embedding_bag` alone would do that, but on an H100 it moves bytes at an eighth of a gather's rate. So it
    gets only the rows with more than two copies, which are few.
    """

    def __init__(self, places: np.ndarray, device: torch.device) -> None:
        order = np.argsort(places, kind="stable")
        distinct, starts, counts = np.unique(places[order], return_index=True, return_counts=True)
        self.places, self._first = upload(distinct, device), upload(order[starts], device)
        self._pairs = self._bags = None
        if (is_pair := counts == 2).any():
            self._pairs = upload(order[starts + is_pair], device), upload(is_pair[:, None], device)
        if (is_bag := counts > 2).any():
            sizes, members = counts[is_bag], order[is_bag.repeat(counts)]
            self._bags = [upload(x, device) for x in (is_bag.nonzero()[0], members, sizes.cumsum() - sizes)]

    def summed(self, copies: Tensor) -> Tensor:  # [copies, width] to [places, width]
        sums = copies.index_select(0, self._first)
        if self._pairs:
            second, is_pair = self._pairs
            sums.addcmul_(copies.index_select(0, second), is_pair.to(copies.dtype))
        if self._bags:
            rows, members, offsets = self._bags
            sums.index_copy_(0, rows, F.embedding_bag(members, copies, offsets, mode="sum"))
        return sums


class VarlenCall(NamedTuple):
    queries: RowIndex
    keys: RowIndex
    source: int  # which tensor has its keys: see `VarlenPlan`
    sizes: tuple[Tensor, Tensor, int, int]  # cu_seqlens of queries and of keys, and the longest of each
    causal: bool


class VarlenPlan(NamedTuple):
    """The causal calls come first, and have each query once."""

    calls: list[VarlenCall]
    # Whether the row's keys and those of earlier passes are one source, end to end. Otherwise they are two.
    joins_past: bool


class _Prefix(NamedTuple):
    readers: list[int]  # neighbouring segments
    positions: range  # in their sequences

    @property
    def copies_saved(self) -> int:
        return (len(self.readers) - 1) * len(self.positions)

    def queries_and_keys(self, segments: list[Segment]) -> tuple[range, Spans]:
        first, last = segments[self.readers[0]], segments[self.readers[-1]]
        return range(first.span.start, last.span.stop), _part(first.ancestors, self.positions)


def plan_varlen_calls(
    segments: list[Segment], width: int, windowed: bool, most_keys: int, device: torch.device
) -> VarlenPlan:
    """Places from `width` on are of earlier passes. No causal call copies more than `most_keys` keys.

    Under a window each reader sees another part of a prefix, so there all prefixes are copied.
    """
    levels = [] if windowed else _long_prefixes(segments)
    read = {reader: prefix.positions.stop for prefix in chain(*levels) for reader in prefix.readers}
    rest = [
        Segment(segment.span, _part(segment.ancestors, range(read.get(number, 0), 2**62)))
        for number, segment in enumerate(segments)
    ]
    causal = [
        [(each.span, (*each.ancestors, each.span)) for each in group.segments]
        for group in group_segments(rest, most_keys, device)
    ]
    others = [[prefix.queries_and_keys(segments) for prefix in level] for level in levels]
    in_past = [{span.start >= width for _, keys in pairs for span in keys} for pairs in causal + others]
    joins_past = any(len(each) > 1 for each in in_past)
    calls = [
        _call(pairs, number < len(causal), width if all(where) and not joins_past else 0, device)
        for number, (pairs, where) in enumerate(zip(causal + others, in_past))
    ]
    return VarlenPlan(calls, joins_past)


def _call(pairs: list[tuple[range, Spans]], causal: bool, first_key: int, device: torch.device) -> VarlenCall:
    """Each pair is some queries and the keys that they attend to. Their source starts at `first_key`."""
    queries, keys = zip(*pairs)
    lengths = [len(span) for span in queries], [sum(map(len, spans)) for spans in keys]
    cu_queries, cu_keys = (upload([0, *accumulate(each)], device, np.int32) for each in lengths)
    in_source = (range(span.start - first_key, span.stop - first_key) for span in chain(*keys))
    sizes = cu_queries, cu_keys, max(lengths[0]), max(lengths[1])
    return VarlenCall(
        RowIndex(queries, device), RowIndex(in_source, device), int(first_key > 0), sizes, causal
    )


def _long_prefixes(segments: list[Segment]) -> list[list[_Prefix]]:
    """From the trie's root down. A level has each segment at most once, so it can be one call."""
    overlaps = [_overlap(a.ancestors, b.ancestors) for a, b in pairwise(segments)]
    levels: list[list[_Prefix]] = []
    subtrees = [(list(range(len(segments))), 0, 0)]
    while subtrees:
        readers, start, level = subtrees.pop()
        between = overlaps[readers[0] : readers[-1]]
        stop = min(between, default=sum(map(len, segments[readers[0]].ancestors)))
        queries = segments[readers[-1]].span.stop - segments[readers[0]].span.start
        if (prefix := _Prefix(readers, range(start, stop))).copies_saved >= COPIES_A_QUERY * queries:
            if level == len(levels):
                levels.append([])
            levels[level].append(prefix)
            start, level = stop, level + 1
        if between:
            subtrees += [(each, start, level) for each in reversed(split_into_subtrees(readers, between))]
    while levels and sum(prefix.copies_saved for prefix in levels[-1]) < COPIES_A_CALL:
        levels.pop()
    return levels


def _overlap(a: Spans, b: Spans) -> int:
    """How many places two paths through the trie both start with."""
    common = 0
    for ours, theirs in zip(a, b):
        if ours.start == theirs.start:
            common += min(len(ours), len(theirs))
        if ours != theirs:
            break
    return common


def _part(path: Spans, positions: range) -> Spans:
    starts = accumulate(map(len, path), initial=0)
    parts = (span[max(0, positions.start - n) : max(0, positions.stop - n)] for span, n in zip(path, starts))
    return tuple(filter(None, parts))
