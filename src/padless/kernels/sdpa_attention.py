"""Attention over a packed row in pure PyTorch, one sequence at a time.

It supports any device, sliding windows, softcaps and attention sinks. `scaled_dot_product_attention` needs a
sequence's keys to be contiguous, so a shared prefix is copied for each sequence that attends to it.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from padless.kernels.attention import AttentionOptions, concat, spans_within, split_keys_and_values
from padless.layout.microbatch import Segment

QUERY_CHUNK = 512  # queries at a time, which bounds the size of a mask
MAX_SCORES = 2**26  # attention scores at a time, where a softcap or sinks need them written out


class SegmentGroup:
    """Adjacent sequences of a packed row, whose keys and values are copied out in one `index_select`.

    `images` are the spans of the row in which attention goes both ways.
    """

    def __init__(self, segments: list[Segment], images: list[range], device: torch.device) -> None:
        self.segments, self._device = segments, device
        self.images = [  # for each sequence, as indices into the keys that it attends to
            [_shift(image, s.num_keys - s.span.stop) for image in spans_within(images, s.span)]
            for s in segments
        ]
        self.queries = slice(segments[0].span.start, segments[-1].span.stop)
        self.query_lengths = [len(segment.span) for segment in segments]
        self.key_lengths = [segment.num_keys for segment in segments]

    @cached_property
    def key_positions(self) -> Tensor:
        """The packed input's indices of the tokens that each sequence attends to, concatenated.

        A shared prefix appears once for each sequence that attends to it.
        """
        return torch.from_numpy(np.concatenate([s.positions for s in self.segments])).to(self._device)


class _Mask(NamedTuple):
    """Which keys some of a sequence's queries see. All ranges index the keys that it attends to."""

    queries: range
    keys: range
    window: int
    images: list[range]

    def build(self, device: torch.device) -> Tensor:
        """Return a `[queries, keys]` mask, true where a query sees a key."""
        queries, keys = (torch.arange(x.start, x.stop, device=device) for x in (self.queries, self.keys))
        last_keys = queries.clone() if self.images else queries
        for image in spans_within(self.images, self.queries):
            rows = _shift(image, -self.queries.start)
            last_keys[rows.start : rows.stop].fill_(_end_of_image(self.images, image.stop) - 1)
        return (keys <= last_keys[:, None]) & (keys > queries[:, None] - self.window)


def _shift(span: range, offset: int) -> range:
    return range(span.start + offset, span.stop + offset)


def _end_of_image(images: list[range], stop: int) -> int:
    """Return where the keys end that the queries before `stop` see: there, unless it is inside an image."""
    return next((image.stop for image in images if stop in image[1:]), stop)


def attend_in_groups(
    groups: list[SegmentGroup],
    query: Tensor,
    keys: list[Tensor],
    values: list[Tensor],
    options: AttentionOptions,
) -> Tensor:
    """Return attention over a row of concatenated sequences, computed for a few sequences at a time.

    Inputs are `[1, heads, tokens, dim]`, and the output is `[1, tokens, heads, dim]`. `keys[0]` has this
    row's keys, and any further entries have the keys of prefixes that earlier microbatches computed. `values`
    is arranged likewise. Each of `groups` is some adjacent sequences, with the positions in the concatenated
    `keys` that they attend to.
    """
    if groups[0].key_lengths == groups[0].query_lengths and len(groups) == 1:  # no ancestors to gather
        key, value = (states[0][:, :, groups[0].queries] for states in (keys, values))
        return attend_group(groups[0], query, key, value, options)
    return _GroupedAttention.apply(groups, options._replace(sinks=None), query, options.sinks, *keys, *values)


class _GroupedAttention(torch.autograd.Function):
    """Attention that is recomputed in the backward pass, so that the copies of shared prefixes are not saved.

    `torch.utils.checkpoint` would sum the copies' gradients in bf16, and a prefix may have thousands of
    copies.
    """

    @staticmethod
    def forward(ctx: Any, groups: list[SegmentGroup], options: AttentionOptions, *tensors: Any) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.groups, ctx.options = groups, options
        query, sinks, *kv = tensors
        (key, value), options = _concat_keys_and_values(kv), options._replace(sinks=sinks)
        outputs = [attend_group(group, *_gather(group, query, key, value), options) for group in groups]
        return concat(outputs, dim=1)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        options, (query, sinks, *kv) = ctx.options, ctx.saved_tensors
        if sinks is not None:
            options = options._replace(sinks=sinks.detach().float().requires_grad_())
        key, value = _concat_keys_and_values(kv)
        grad_q = torch.empty_like(query)
        grad_k, grad_v = (torch.zeros_like(states, dtype=torch.float32) for states in (key, value))
        for group in ctx.groups:
            leaves: list[Any] = [x.detach().requires_grad_() for x in _gather(group, query, key, value)]
            q, k, v = leaves
            with torch.enable_grad():
                attend_group(group, q, k, v, options).backward(grad_output[:, group.queries])
            grad_q[:, :, group.queries] = q.grad
            grad_k.index_add_(2, group.key_positions, k.grad.float())
            grad_v.index_add_(2, group.key_positions, v.grad.float())
        lengths = [states.shape[2] for states in split_keys_and_values(kv)[0]]
        # Copy the parts, because a view kept as a cached prefix's gradient would keep the whole alive.
        grad_kv = [x.to(query.dtype, copy=True) for grad in (grad_k, grad_v) for x in grad.split(lengths, 2)]
        return None, None, grad_q, None if sinks is None else options.sinks.grad, *grad_kv


def _concat_keys_and_values(kv: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    keys, values = split_keys_and_values(kv)
    return concat(keys, dim=2), concat(values, dim=2)


def _gather(group: SegmentGroup, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    positions = group.key_positions
    return query[:, :, group.queries], key.index_select(2, positions), value.index_select(2, positions)


def attend_group(
    group: SegmentGroup, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
) -> Tensor:
    """Return attention for a group of adjacent sequences, as `[1, tokens, heads, dim]`.

    `key` and `value` must hold each sequence's tokens end to end, with its own copy of any shared prefix.
    """
    keys, values = (_repeat_kv(states, query).split(group.key_lengths, dim=2) for states in (key, value))
    segments = zip(query.split(group.query_lengths, dim=2), keys, values, group.images)
    outputs = [output for segment in segments for output in _attend_segment(*segment, options)]
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)


def _repeat_kv(states: Tensor, query: Tensor) -> Tensor:
    return states.repeat_interleave(query.shape[1] // states.shape[1], dim=1)


def _attend_segment(
    query: Tensor, key: Tensor, value: Tensor, images: list[range], options: AttentionOptions
) -> Iterator[Tensor]:
    """Yield one sequence's attention, which is causal except in `images`, a chunk of queries at a time.

    If there are fewer queries than keys, the queries belong to the last tokens.
    """
    stop = key.shape[2] - query.shape[2]
    can_use_sdpa = not options.softcap and options.sinks is None
    if can_use_sdpa and not (stop or options.window or images):
        yield F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=options.scale)
        return
    window = options.window or key.shape[2]
    size = QUERY_CHUNK
    if not can_use_sdpa:
        size = min(size, math.ceil(MAX_SCORES / (query.shape[1] * window)))
    for q in query.split(size, dim=2):
        start, stop = stop, stop + q.shape[2]
        first, last = max(0, start - window + 1), _end_of_image(images, stop)
        k, v = key[:, :, first:last], value[:, :, first:last]
        mask = _Mask(range(start, stop), range(first, last), window, images)
        if can_use_sdpa:
            yield F.scaled_dot_product_attention(q, k, v, attn_mask=mask.build(q.device), scale=options.scale)
        elif torch.is_grad_enabled():  # saved for backward, the scores would grow with queries times keys
            yield checkpoint(
                _eager_attention, q, k, v, mask, options, use_reentrant=False, preserve_rng_state=False
            )
        else:
            yield _eager_attention(q, k, v, mask, options)


def _eager_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: _Mask, options: AttentionOptions
) -> Tensor:
    """Return attention with an explicit fp32 softmax, since SDPA supports no softcap or attention sinks."""
    scores = (query.float() * (options.scale / (options.softcap or 1))) @ key.float().mT
    if options.softcap:
        scores = scores.tanh() * options.softcap
    scores = scores.masked_fill(~mask.build(query.device), -torch.inf)
    if options.sinks is not None:
        sinks = options.sinks.float()[:, None, None].expand(*scores.shape[:3], 1)
        scores = torch.cat([scores, sinks], dim=-1)
    return scores.softmax(-1)[..., : key.shape[2]].to(value.dtype) @ value
