"""GPU attention over a packed row: several calls of FlashAttention's varlen kernel, merged by log-sum-exp.

One causal call covers each sequence's own, unshared tokens. A long shared prefix is read once by all the
queries that follow it, in a further call that is not causal. A short prefix is instead copied in front of
each sequence's own keys, because merging another call's result would take more memory traffic than the copies
do.

Where attention goes both ways inside an image, one more call gives each token the *later* tokens of its
image. That is causal attention over the image in reverse order.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from padless.kernels.attention import (
    AttentionOptions,
    concat,
    group_segments,
    merge_logsumexp_,
    merge_sinks_,
    sinks_backward,
    split_keys_and_values,
)
from padless.layout.inputs import upload
from padless.layout.microbatch import Positions, Segment
from padless.layout.trie import split_into_subtrees

MAX_HEAD_DIM = 256
MAX_BF16_CALLS = 3  # the gradients of up to this many calls are added in bf16, and those of more in fp32
# The cost of reading a shared prefix in a separate kernel call, measured in key copies: this much for each
# query in the call, and this much for launching it.
COST_PER_QUERY, COST_PER_CALL = 3, 512

Spans = tuple[range, ...]
# What a call's queries attend to: their own sequence causally, a shared prefix, or the rest of their image.
CallKind = Literal["causal", "prefix", "image"]


class RowIndex:
    """Selects spans along the first dimension of a `[tokens, heads, dim]` tensor.

    Spans may overlap, or run backwards.
    """

    def __init__(self, spans: Iterable[range], device: torch.device) -> None:
        self._spans, self._device = [span for span in spans if span], device
        is_contiguous = self._spans[0].step == 1 and all(a.stop == b.start for a, b in pairwise(self._spans))
        self._slice = slice(self._spans[0].start, self._spans[-1].stop) if is_contiguous else None

    def gather(self, tensor: Tensor) -> Tensor:
        """Return the selected tokens of a `[tokens, heads, dim]` tensor: a view if adjacent, else a copy."""
        return tensor[self._slice] if self._slice else tensor.index_select(0, self._index)

    def write_back(self, tensor: Tensor, rows: Tensor) -> None:
        """Copy the tokens that `gather` selected (`rows`) back into `tensor`, after an in-place change."""
        if not self._slice:
            tensor.index_copy_(0, self._index, rows)

    def scatter_add(self, total: Tensor | None, grad: Tensor, length: int, dtype: torch.dtype) -> Tensor:
        """Add the selected tokens' gradient to `total`, and return `total`. This is the backward of `gather`.

        If `total` is None, it starts as zeros for `length` tokens, in `dtype`.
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
        return np.concatenate([np.arange(span.start, span.stop, span.step) for span in self._spans])

    @cached_property
    def _index(self) -> Tensor:
        return upload(self._positions, self._device)

    @cached_property
    def _is_ascending(self) -> bool:
        return self._spans[0].step == 1 and all(a.stop <= b.start for a, b in pairwise(self._spans))

    @cached_property
    def _duplicates(self) -> "DuplicateRows":
        return DuplicateRows(self._positions, self._device)


class DuplicateRows:
    """The backward pass of an `index_select` that selects some tokens more than once.

    It sums the gradients of each token's copies, and rounds each sum only once. `embedding_bag` alone would
    do that, but on an H100 it is eight times slower per byte than `index_select`. So `embedding_bag` gets
    only the tokens with more than two copies, which are few.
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
        """Return one gradient for each distinct token that `index_select` selected, summed over its copies.

        `grad` is `[selected tokens, dim]`, in which a token that was selected k times has k entries. The
        result is `[distinct tokens, dim]`, in ascending order of the tokens' indices.
        """
        sums = grad.index_select(0, self._first_copies)
        if self._pairs:
            second_copies, is_pair = self._pairs
            sums.addcmul_(grad.index_select(0, second_copies), is_pair.to(grad.dtype))
        if self._bags:
            rows, members, offsets = self._bags
            sums.index_copy_(0, rows, F.embedding_bag(members, grad, offsets, mode="sum"))
        return sums


class VarlenCall(NamedTuple):
    """The arguments of one call of FlashAttention's variable-length kernel: which queries see which keys."""

    queries: RowIndex
    keys: RowIndex  # and values
    source: int  # which tensor `keys` indexes: 0 for the row's, or 1 for the cached spans'
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    kind: CallKind


class VarlenPlan(NamedTuple):
    """The FlashAttention calls that compute attention over one packed row.

    The causal calls come first, and every query is in exactly one of them. The other calls read shared
    prefixes, or the later tokens of images.
    """

    calls: list[VarlenCall]
    # Whether the packed row's keys and the cached keys are concatenated into one tensor, as some call needs
    # both.
    single_source: bool


class _SharedPrefix(NamedTuple):
    """A span of prefix tokens that several adjacent sequences of a packed row all attend to."""

    segment_indices: list[int]
    positions: range  # within those segments' sequences

    @property
    def copies_saved(self) -> int:
        """How many key copies are avoided by reading this prefix once, and not once for each sequence."""
        return (len(self.segment_indices) - 1) * len(self.positions)

    def queries_and_keys(self, segments: list[Segment]) -> tuple[range, Spans]:
        first, last = segments[self.segment_indices[0]], segments[self.segment_indices[-1]]
        return range(first.span.start, last.span.stop), _slice_spans(first.ancestors, self.positions)


def plan_varlen_calls(
    segments: list[Segment],
    width: int,
    windowed: bool,
    max_keys: int,
    device: torch.device,
    images: Sequence[range] = (),
) -> VarlenPlan:
    """Plan the FlashAttention calls for a packed row of `width` tokens.

    Key indices from `width` on refer to cached prefixes, which earlier microbatches computed. The causal
    call, over each sequence's unshared tokens, is split so that no part copies more than `max_keys` keys.
    Under a sliding window (`windowed`) each query sees a different part of a prefix, so every prefix is
    copied. `images` are the spans, of two or more tokens, in which attention goes both ways.
    """
    levels = [] if windowed else _find_long_prefixes(segments)
    # For each sequence, how many of its prefix tokens are read by the separate, non-causal calls.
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
        kind: CallKind = "causal" if index < len(causal_calls) else "prefix"
        calls.append(_build_call(pairs, kind, source_start, device))
    if images:
        # Backwards, the n-th query from the image's last but one sees the first n keys from its last.
        later: list[tuple[range, Spans]] = [(image[-2::-1], (image[:0:-1],)) for image in images]
        calls.append(_build_call(later, "image", 0, device))
    return VarlenPlan(calls, single_source)


def _build_call(
    pairs: list[tuple[range, Spans]], kind: CallKind, source_start: int, device: torch.device
) -> VarlenCall:
    """Build one FlashAttention call from `pairs` of `(query positions, spans of keys that they see)`.

    Key positions are numbered along the packed row and then along the prefixes that earlier microbatches
    cached. `source_start` is the number of the first key in the tensor that this call reads.
    """
    queries, keys = zip(*pairs)
    query_lengths, key_lengths = [len(span) for span in queries], [sum(map(len, spans)) for spans in keys]
    key_rows = (
        range(span.start - source_start, span.stop - source_start, span.step) for span in chain(*keys)
    )
    return VarlenCall(
        queries=RowIndex(queries, device),
        keys=RowIndex(key_rows, device),
        source=1 if source_start else 0,
        cu_seqlens_q=upload([0, *accumulate(query_lengths)], device, np.int32),
        cu_seqlens_k=upload([0, *accumulate(key_lengths)], device, np.int32),
        max_seqlen_q=max(query_lengths),
        max_seqlen_k=max(key_lengths),
        kind=kind,
    )


def _find_long_prefixes(segments: list[Segment]) -> list[list[_SharedPrefix]]:
    """Return the shared prefixes that are cheaper to read in a separate kernel call than to copy.

    They are grouped by nesting depth, such as a system prompt first and then each question. A sequence has at
    most one prefix at each depth, so one call serves each depth.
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
    """Return how many leading tokens two packed sequences share.

    `a` and `b` each list the ranges of indices at which a sequence's tokens are stored in the packed input. A
    shared token is stored once, so it has the same index in both.
    """
    length = 0
    for span_a, span_b in zip(a, b):
        if span_a.start == span_b.start:
            length += min(len(span_a), len(span_b))
        if span_a != span_b:
            break
    return length


def _slice_spans(spans: Spans, positions: range) -> Spans:
    """Slice a list of ranges as if they were concatenated, and return the result as ranges.

    For example, `positions=range(1, 3)` of `(range(0, 2), range(7, 9))` gives `(range(1, 2), range(7, 8))`.
    """
    offsets = accumulate(map(len, spans), initial=0)
    parts = (
        span[max(0, positions.start - offset) : max(0, positions.stop - offset)]
        for span, offset in zip(spans, offsets)
    )
    return tuple(part for part in parts if part)


class VarlenAttention(torch.autograd.Function):
    """Computes attention over a packed row, by making the FlashAttention calls of a `VarlenPlan`.

    Inputs are `[1, heads, tokens, dim]`, and the output is `[1, tokens, heads, dim]`. `kv` is the packed
    row's keys, the keys of each prefix that an earlier microbatch cached, and then the values in the same
    order. It calls the aten operators directly, because the backward of torch's `varlen_attn` drops the
    log-sum-exp's gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        plan: VarlenPlan,
        options: AttentionOptions,
        query: Tensor,
        sinks: Tensor | None,
        *kv: Tensor,
    ) -> Tensor:
        q, (keys, values) = _to_token_major(query), _build_sources(kv, plan)
        ctx.plan, ctx.options = plan, options
        results = []
        for call in plan.calls:
            args, kwargs = _kernel_arguments(call, options)
            part, part_logsumexp, *ctx.rng_state, _ = torch.ops.aten._flash_attention_forward(
                call.queries.gather(q),
                call.keys.gather(keys[call.source]),
                call.keys.gather(values[call.source]),
                *args,
                False,  # return_debug_mask
                **kwargs,
            )
            results.append((part, part_logsumexp))

        num_causal = sum(call.kind == "causal" for call in plan.calls)
        outputs, logsumexps = zip(*results[:num_causal])
        output = concat(outputs, 0)  # [tokens, heads, dim]
        logsumexp = concat(logsumexps, 1).T  # [tokens, heads]
        for call, (part, part_logsumexp) in zip(plan.calls[num_causal:], results[num_causal:]):
            rows = call.queries
            rows_output, rows_logsumexp = rows.gather(output), rows.gather(logsumexp)
            log_odds = (part_logsumexp.T - rows_logsumexp)[..., None]  # fp32, while the output stays in bf16
            rows_output.mul_((-log_odds).sigmoid_()).addcmul_(part, log_odds.sigmoid_())
            rows.write_back(output, rows_output)
            merge_logsumexp_(rows_logsumexp, part_logsumexp.T)
            rows.write_back(logsumexp, rows_logsumexp)
        if sinks is not None:
            merge_sinks_(output, logsumexp, sinks)
        ctx.save_for_backward(query, sinks, output, logsumexp, *kv)
        return output[None]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, sinks, output, logsumexp, *kv = ctx.saved_tensors
        q, (keys, values), grad_output = _to_token_major(query), _build_sources(kv, ctx.plan), grad_output[0]
        dtype = query.dtype if len(ctx.plan.calls) <= MAX_BF16_CALLS else torch.float32
        grads: dict[Tensor, Tensor] = {}  # of the queries, and of each source of keys or values
        for call in ctx.plan.calls:
            args, kwargs = _kernel_arguments(call, ctx.options)
            inputs = (call.queries, q), (call.keys, keys[call.source]), (call.keys, values[call.source])
            call_grads = torch.ops.aten._flash_attention_backward(
                call.queries.gather(grad_output),
                *(rows.gather(tensor) for rows, tensor in inputs),
                call.queries.gather(output),
                call.queries.gather(logsumexp).T.contiguous(),
                *args,
                *ctx.rng_state,
                **kwargs,
            )
            for (rows, tensor), grad in zip(inputs, call_grads):
                grads[tensor] = rows.scatter_add(grads.get(tensor), grad, len(tensor), dtype)

        grad_kv = []
        for sources, tensors in zip((keys, values), split_keys_and_values(kv)):
            for source, members in zip(sources, _group_by_source(tensors, ctx.plan)):
                # Copy the parts, or a view kept as a cached prefix's gradient would keep the whole alive.
                parts = grads[source].split([member.shape[2] for member in members])
                grad_kv += [part.to(query.dtype, copy=len(members) > 1) for part in parts]
        grad_q, *grad_kv = (grad.transpose(0, 1)[None] for grad in (grads[q].to(query.dtype), *grad_kv))
        grad_sinks = None if sinks is None else sinks_backward(grad_output, output, logsumexp, sinks)
        return None, None, grad_q, grad_sinks, *grad_kv


def _to_token_major(states: Tensor) -> Tensor:
    """View `[1, heads, tokens, dim]` as `[tokens, heads, dim]`."""
    return states[0].transpose(0, 1)


def _build_sources(kv: Sequence[Tensor], plan: VarlenPlan) -> list[list[Tensor]]:
    """Concatenate the packed row's keys and the cached prefixes' keys into FlashAttention's inputs.

    Returns a list of one or two `[tokens, heads, dim]` key tensors, and a matching list for the values.
    """
    return [
        [concat([_to_token_major(x) for x in members], 0) for members in _group_by_source(tensors, plan)]
        for tensors in split_keys_and_values(kv)
    ]


def _group_by_source(tensors: Sequence[Tensor], plan: VarlenPlan) -> list[Sequence[Tensor]]:
    """Split the keys (or values) into one or two lists, each to be concatenated into one kernel input.

    `tensors` has the packed row's own tensor, and then one for each cached prefix. If `plan.single_source`,
    they all form one list. Otherwise the packed row's tensor is one list, and the cached tensors are the
    other.
    """
    return [tensors] if plan.single_source or len(tensors) == 1 else [tensors[:1], tensors[1:]]


def _kernel_arguments(call: VarlenCall, options: AttentionOptions) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the positional and keyword arguments that the forward and the backward kernel have in common.

    With more keys than queries, the kernel's causal mask takes the queries to be the last tokens. That is
    right for a sequence whose keys start with a copied prefix.
    """
    window, is_masked = options.window if call.kind == "causal" else None, call.kind != "prefix"
    dropout, is_causal = 0.0, is_masked and not window  # a window's right size of 0 is causal
    args = call.cu_seqlens_q, call.cu_seqlens_k, call.max_seqlen_q, call.max_seqlen_k, dropout, is_causal
    return args, {
        "scale": options.scale,
        "window_size_left": window - 1 if window else -1,
        "window_size_right": 0 if is_masked else -1,
    }
