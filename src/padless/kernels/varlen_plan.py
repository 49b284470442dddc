"""Decides which queries and keys of a packed row go into each call of FlashAttention's varlen kernel.

The causal call has each segment's own keys. A long shared prefix is read once by all the queries that follow
it, in a further call that is not causal. A short prefix is instead copied in front of each segment's own
keys, because merging another call's result would move more bytes than the copies do.
"""

from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from padless.kernels.attention import group_segments
from padless.layout.inputs import upload
from padless.layout.microbatch import Positions, Segment
from padless.layout.trie import split_into_subtrees

# The cost of a further call, counted in copied keys: for each of its queries, and once for its launches.
COST_PER_QUERY, COST_PER_CALL = 3, 512

Spans = tuple[range, ...]


class RowIndex:
    """Selects spans of rows from a `[tokens, heads, dim]` tensor, in order. A row may be selected twice."""

    def __init__(self, spans: Iterable[range], device: torch.device) -> None:
        self._spans, self._device = [span for span in spans if span], device
        is_contiguous = all(a.stop == b.start for a, b in pairwise(self._spans))
        self._slice = slice(self._spans[0].start, self._spans[-1].stop) if is_contiguous else None

    def gather(self, tensor: Tensor) -> Tensor:
        """Return the selected rows: a view if they are contiguous, and otherwise a copy."""
        return tensor[self._slice] if self._slice else tensor.index_select(0, self._index)

    def write_back(self, tensor: Tensor, rows: Tensor) -> None:
        """Make `tensor` reflect in-place changes to the `rows` that `gather` returned."""
        if not self._slice:
            tensor.index_copy_(0, self._index, rows)

    def scatter_add(self, total: Tensor | None, grad: Tensor, length: int, dtype: torch.dtype) -> Tensor:
        """Add the gradient of the gathered rows to `total`, and return it. This is the backward of `gather`.

        If `total` is None, it starts as `length` rows of zeros in `dtype`.
        """
        if not self._is_ascending:
            grad = self._duplicates.sum(grad.flatten(1)).view(-1, *grad.shape[1:])
        if total is None and len(grad) == length:
            return grad.to(dtype)
        total = grad.new_zeros(length, *grad.shape[1:], dtype=dtype) if total is None else total
        if self._slice:
            total[self._slice].add_(grad)
            return total
        index = self._index if self._is_ascending else self._duplicates.distinct
        return total.index_add_(0, index, grad.to(dtype))

    @cached_property
    def _positions(self) -> Positions:
        return np.concatenate([np.arange(span.start, span.stop) for span in self._spans])

    @cached_property
    def _index(self) -> Tensor:
        return upload(self._positions, self._device)

    @cached_property
    def _is_ascending(self) -> bool:
        return all(a.stop <= b.start for a, b in pairwise(self._spans))

    @cached_property
    def _duplicates(self) -> "DuplicateRows":
        return DuplicateRows(self._positions, self._device)


class DuplicateRows:
    """Sums the gradients of rows that were gathered more than once, and rounds each sum only once.

    `embedding_bag` alone would do that, but on an H100 it moves bytes at an eighth of a gather's rate. So it
    gets only the rows with more than two copies, which are few.
    """

    def __init__(self, positions: Positions, device: torch.device) -> None:
        order = np.argsort(positions, kind="stable")
        distinct, starts, counts = np.unique(positions[order], return_index=True, return_counts=True)
        self.distinct, self._first_copies = upload(distinct, device), upload(order[starts], device)
        is_pair, is_bag = counts == 2, counts > 2
        self._pairs = self._bags = None
        if is_pair.any():
            second_copies = order[np.where(is_pair, starts + 1, starts)]
            self._pairs = upload(second_copies, device), upload(is_pair[:, None], device)
        if is_bag.any():
            sizes, members = counts[is_bag], order[is_bag.repeat(counts)]
            self._bags = [upload(x, device) for x in (is_bag.nonzero()[0], members, sizes.cumsum() - sizes)]

    def sum(self, grad: Tensor) -> Tensor:
        """Reduce a `[gathered rows, width]` gradient to `[distinct rows, width]`."""
        sums = grad.index_select(0, self._first_copies)
        if self._pairs:
            second_copies, is_pair = self._pairs
            sums.addcmul_(grad.index_select(0, second_copies), is_pair.to(grad.dtype))
        if self._bags:
            rows, members, offsets = self._bags
            sums.index_copy_(0, rows, F.embedding_bag(members, grad, offsets, mode="sum"))
        return sums


class VarlenCall(NamedTuple):
    """One call of the varlen kernel."""

    queries: RowIndex
    keys: RowIndex  # and values
    source: int  # which tensor `keys` indexes: 0 for the row's, or 1 for the cached spans'
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    causal: bool


class VarlenPlan(NamedTuple):
    """The kernel calls for a packed row. The causal calls come first, and together have each query once."""

    calls: list[VarlenCall]
    # Whether the row's keys and the cached keys are concatenated into source 0, because a call needs both.
    single_source: bool


class _SharedPrefix(NamedTuple):
    """Tokens that several neighbouring segments have among their ancestors."""

    segment_indices: list[int]
    positions: range  # within those segments' sequences

    @property
    def copies_saved(self) -> int:
        """How many fewer keys are gathered if this prefix is read once, and not once for each segment."""
        return (len(self.segment_indices) - 1) * len(self.positions)

    def queries_and_keys(self, segments: list[Segment]) -> tuple[range, Spans]:
        first, last = segments[self.segment_indices[0]], segments[self.segment_indices[-1]]
        return range(first.span.start, last.span.stop), _slice_spans(first.ancestors, self.positions)


def plan_varlen_calls(
    segments: list[Segment], width: int, windowed: bool, max_keys: int, device: torch.device
) -> VarlenPlan:
    """Plan the kernel calls for a row of `width` tokens. Key positions from `width` on are cached ones.

    The causal call is split so that no part gathers more than `max_keys` keys. Under a sliding window each
    query sees a different part of a prefix, so all prefixes are copied.
    """
    levels = [] if windowed else _find_long_prefixes(segments)
    # For each segment, how many of its ancestors' tokens the calls that are not causal cover.
    covered = {index: prefix.positions.stop for prefix in chain(*levels) for index in prefix.segment_indices}
    uncovered = [
        Segment(segment.span, _slice_spans(segment.ancestors, range(covered.get(index, 0), 2**62)))
        for index, segment in enumerate(segments)
    ]
    causal_calls = [
        [(segment.span, (*segment.ancestors, segment.span)) for segment in group]
        for group in group_segments(uncovered, max_keys)
    ]
    prefix_calls = [[prefix.queries_and_keys(segments) for prefix in level] for level in levels]
    all_calls = causal_calls + prefix_calls
    is_cached = [[span.start >= width for _, keys in pairs for span in keys] for pairs in all_calls]
    single_source = any(any(flags) and not all(flags) for flags in is_cached)
    calls = []
    for index, (pairs, flags) in enumerate(zip(all_calls, is_cached)):
        source_start = width if all(flags) and not single_source else 0
        calls.append(_build_call(pairs, index < len(causal_calls), source_start, device))
    return VarlenPlan(calls, single_source)


def _build_call(
    pairs: list[tuple[range, Spans]], causal: bool, source_start: int, device: torch.device
) -> VarlenCall:
    """Build a call from pairs of a span of queries and the spans of keys that those attend to.

    `source_start` is the key position at which the tensor that holds these keys begins.
    """
    queries, keys = zip(*pairs)
    query_lengths, key_lengths = [len(span) for span in queries], [sum(map(len, spans)) for spans in keys]
    key_rows = (range(span.start - source_start, span.stop - source_start) for span in chain(*keys))
    return VarlenCall(
        queries=RowIndex(queries, device),
        keys=RowIndex(key_rows, device),
        source=1 if source_start else 0,
        cu_seqlens_q=upload([0, *accumulate(query_lengths)], device, np.int32),
        cu_seqlens_k=upload([0, *accumulate(key_lengths)], device, np.int32),
        max_seqlen_q=max(query_lengths),
        max_seqlen_k=max(key_lengths),
        causal=causal,
    )


def _find_long_prefixes(segments: list[Segment]) -> list[list[_SharedPrefix]]:
    """Return the shared prefixes that are worth reading in a call of their own, by level from the root down.

    A level has each segment at most once, so all its prefixes can go into one call.
    """
    overlaps = [_shared_length(a.ancestors, b.ancestors) for a, b in pairwise(segments)]
    levels: list[list[_SharedPrefix]] = []
    subtrees = [(list(range(len(segments))), 0, 0)]
    while subtrees:
        indices, start, level = subtrees.pop()
        first, last = indices[0], indices[-1]
        within = overlaps[first:last]
        stop = min(within, default=sum(map(len, segments[first].ancestors)))
        num_queries = segments[last].span.stop - segments[first].span.start
        prefix = _SharedPrefix(indices, range(start, stop))
        if prefix.copies_saved >= COST_PER_QUERY * num_queries:
            if level == len(levels):
                levels.append([])
            levels[level].append(prefix)
            start, level = stop, level + 1
        if within:
            subtrees += [(child, start, level) for child in reversed(split_into_subtrees(indices, within))]
    while levels and sum(prefix.copies_saved for prefix in levels[-1]) < COST_PER_CALL:
        levels.pop()
    return levels


def _shared_length(a: Spans, b: Spans) -> int:
    """Return the number of key positions that two segments' ancestors both start with."""
    length = 0
    for span_a, span_b in zip(a, b):
        if span_a.start == span_b.start:
            length += min(len(span_a), len(span_b))
        if span_a != span_b:
            break
    return length


def _slice_spans(spans: Spans, positions: range) -> Spans:
    """Return the parts of `spans` that lie at `positions` when the spans are laid end to end."""
    offsets = accumulate(map(len, spans), initial=0)
    parts = (
        span[max(0, positions.start - offset) : max(0, positions.stop - offset)]
        for span, offset in zip(spans, offsets)
    )
    return tuple(part for part in parts if part)
