"""Attention in plain torch. It needs each segment's keys end to end, and so copies a prefix for each."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from padless.kernels.attention import AttentionOptions
from padless.layout.microbatch import Segment

QUERY_CHUNK = 512  # bounds the masks of the portable kernel
MOST_SCORES = 2**26  # and this the scores that it writes out for a cap or sinks


class SegmentGroup:
    """Neighbouring segments that go through a kernel in one call."""

    def __init__(self, segments: list[Segment], device: torch.device) -> None:
        self.segments, self._device = segments, device
        self.queries = slice(segments[0].span.start, segments[-1].span.stop)
        self.query_lengths = [len(segment.span) for segment in segments]
        self.key_lengths = [_key_length(segment) for segment in segments]

    @cached_property
    def places(self) -> Tensor:
        return torch.from_numpy(np.concatenate([s.positions for s in self.segments])).to(self._device)


def group_segments(segments: list[Segment], most_keys: int, device: torch.device) -> list[SegmentGroup]:
    groups, keys = list[list[Segment]](), 0
    for segment in segments:
        if not groups or keys + _key_length(segment) > most_keys:
            groups.append([])
            keys = 0
        groups[-1].append(segment)
        keys += _key_length(segment)
    return [SegmentGroup(group, device) for group in groups]


def _key_length(segment: Segment) -> int:
    return len(segment.span) + sum(map(len, segment.ancestors))


def attend_in_groups(
    groups: list[SegmentGroup],
    query: Tensor,
    keys: list[Tensor],
    values: list[Tensor],
    options: AttentionOptions,
) -> Tensor:
    """The groups' places count along `keys`, end to end."""
    if groups[0].key_lengths == groups[0].query_lengths and len(groups) == 1:  # nothing to copy
        key, value = (states[0][:, :, groups[0].queries] for states in (keys, values))
        return portable(groups[0], query, key, value, options)
    return _InGroups.apply(groups, options._replace(sinks=None), query, options.sinks, *keys, *values)


class _InGroups(torch.autograd.Function):
    """Checkpoints each group, since the copies would add up if they were kept for backward.

    Torch's own checkpoint would add the groups' gradients in bf16, and a prefix may have thousands of copies.
    """

    @staticmethod
    def forward(ctx: Any, groups: list[SegmentGroup], options: AttentionOptions, *tensors: Any) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.call = groups, options
        query, sinks, *states = tensors
        whole, options = _end_to_end(states), options._replace(sinks=sinks)
        outputs = [portable(group, *_gathered(group, query, *whole), options) for group in groups]
        return concat(outputs, dim=1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (groups, options), (query, sinks, *states) = ctx.call, ctx.saved_tensors
        if sinks is not None:
            options = options._replace(sinks=sinks.detach().float().requires_grad_())
        whole, of_query = _end_to_end(states), torch.empty_like(query)
        totals = [torch.zeros_like(each, dtype=torch.float32) for each in whole]
        for group in groups:
            leaves: list[Any] = [x.detach().requires_grad_() for x in _gathered(group, query, *whole)]
            with torch.enable_grad():
                portable(group, leaves[0], leaves[1], leaves[2], options).backward(gradient[:, group.queries])
            of_query[:, :, group.queries] = leaves[0].grad
            for total, leaf in zip(totals, leaves[1:]):
                total.index_add_(2, group.places, leaf.grad.float())
        lengths = [each.shape[2] for each in states[: len(states) // 2]]
        # Copies, because a view would keep the whole alive for as long as any stretch is kept.
        parts = [part.to(query.dtype, copy=True) for total in totals for part in total.split(lengths, dim=2)]
        return None, None, of_query, None if sinks is None else options.sinks.grad, *parts


def _end_to_end(states: list[Tensor]) -> list[Tensor]:
    """Keys and then as many values, to one tensor of each."""
    half = len(states) // 2
    return [concat(states[:half], dim=2), concat(states[half:], dim=2)]


def concat(parts: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat(list(parts), dim) if len(parts) > 1 else parts[0]


def _gathered(
    group: SegmentGroup, query: Tensor, key: Tensor, value: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return query[:, :, group.queries], key.index_select(2, group.places), value.index_select(2, group.places)


def _repeat_heads(states: Tensor, query: Tensor) -> Tensor:
    return states.repeat_interleave(query.shape[1] // states.shape[1], dim=1)


def portable(
    group: SegmentGroup, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
) -> Tensor:
    """Plain torch, one segment at a time: any device, window, cap and sinks."""
    keys, values = (_repeat_heads(states, query).split(group.key_lengths, dim=2) for states in (key, value))
    segments = zip(query.split(group.query_lengths, dim=2), keys, values)
    outputs = [output for q, k, v in segments for output in _attend_to_end(q, k, v, options)]
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)


def _attend_to_end(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Iterator[Tensor]:
    """Causal attention for queries that are the last of the keys, a chunk of them at a time."""
    stop, fused = key.shape[2] - query.shape[2], not options.softcap and options.sinks is None
    if fused and not (stop or options.window):
        yield F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=options.scale)
        return
    window = options.window or key.shape[2]
    size = QUERY_CHUNK if fused else min(QUERY_CHUNK, -(-MOST_SCORES // (query.shape[1] * window)))
    for chunk in query.split(size, dim=2):
        start, stop = stop, stop + chunk.shape[2]
        first = max(0, start - window + 1)
        k, v = key[:, :, first:stop], value[:, :, first:stop]
        if fused:
            visible = _visible(chunk, k, window)
            yield F.scaled_dot_product_attention(chunk, k, v, attn_mask=visible, scale=options.scale)
        elif torch.is_grad_enabled():  # kept for backward, the scores would grow with queries times keys
            yield checkpoint(_by_scores, chunk, k, v, options, use_reentrant=False, preserve_rng_state=False)
        else:
            yield _by_scores(chunk, k, v, options)


def _visible(query: Tensor, key: Tensor, window: int | None) -> Tensor:  # [queries, keys]
    places = torch.arange(key.shape[2], device=query.device)
    behind = places[-query.shape[2] :, None] - places
    return (behind >= 0) & (behind < (window or len(places)))


def _by_scores(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    scores = (query.float() * (options.scale / (options.softcap or 1))) @ key.float().mT
    if options.softcap:
        scores = scores.tanh() * options.softcap
    scores = scores.masked_fill(~_visible(query, key, options.window), -torch.inf)
    if options.sinks is not None:
        sinks = options.sinks.float()[:, None, None].expand(*scores.shape[:3], 1)
        scores = torch.cat([scores, sinks], dim=-1)
    return scores.softmax(-1)[..., : key.shape[2]].to(value.dtype) @ value
