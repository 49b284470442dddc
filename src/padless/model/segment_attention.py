"""Attention over a packed row, at the cost of its segments and never of the row's square."""

import inspect
from collections.abc import Iterator
from functools import cache, cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import varlen
from torch.utils.checkpoint import checkpoint

from padless.layout.inputs import Segment
from padless.model.attention import Options
from padless.model.carry import Carry
from padless.model.cpu_attention import BlockAttention, blocks_of

VARLEN, CPU_FLASH, PORTABLE = "varlen_attn", "CPU flash attention", "attention by segment"
QUERY_CHUNK = 512  # bounds the masks of the portable kernel


class SegmentAttention:
    """The `Attender` of one microbatch, on the kernel that was chosen at start-up."""

    def __init__(
        self, segments: list[Segment], device: torch.device, kernel: str, carry: Carry | None = None
    ) -> None:
        self.carry = carry or Carry()
        self.segments = sorted((s for s in segments if s.own), key=lambda segment: segment.own.start)
        self.device, self.kernel = device, kernel
        self.query_lengths = [len(segment.own) for segment in self.segments]
        self.key_lengths = [len(s.own) + sum(map(len, s.ancestors)) for s in self.segments]
        self.shares = self.key_lengths != self.query_lengths
        self.blocks = blocks_of(self.segments)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        if options.window and options.window >= max(self.key_lengths):
            options = options._replace(window=None)
        if self.kernel == CPU_FLASH and not options.window:
            return BlockAttention.apply(query, key, value, self.blocks, options.scale)
        # FlashAttention has no fp32, which is what the self-check runs a model in.
        kernel = self.variable_length if self.kernel == VARLEN and query.itemsize == 2 else self.portable
        if self.shares and torch.is_grad_enabled():
            # These kernels copy a prefix for each segment. Kept for backward, the copies would add up.
            return checkpoint(
                kernel, query, key, value, options, use_reentrant=False, preserve_rng_state=False
            )
        return kernel(query, key, value, options)

    def variable_length(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        """One FlashAttention call. With more keys than queries it aligns their ends, as a segment needs."""
        key, value = self._with_ancestors(key), self._with_ancestors(value)
        grouped = {"enable_gqa": True} if _varlen_takes_gqa() else {}
        if not grouped:
            key, value = _repeat_heads(key, query), _repeat_heads(value, query)
        kernel: Any = varlen.varlen_attn  # its signature differs between the supported versions of torch
        output = kernel(
            *(states[0].transpose(0, 1) for states in (query, key, value)),  # [tokens, heads, dim]
            *self._offsets,
            max(self.query_lengths),
            max(self.key_lengths),
            scale=options.scale,
            window_size=(options.window - 1 if options.window else -1, 0),
            **grouped,
        )
        return output[None]

    def portable(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        """Plain torch, one segment at a time: any device, window and cap."""
        keys = _repeat_heads(self._with_ancestors(key), query).split(self.key_lengths, dim=2)
        values = _repeat_heads(self._with_ancestors(value), query).split(self.key_lengths, dim=2)
        segments = zip(query.split(self.query_lengths, dim=2), keys, values)
        outputs = [output for q, k, v in segments for output in _attend_to_end(q, k, v, options)]
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)

    def _with_ancestors(self, states: Tensor) -> Tensor:
        if not self.shares:
            return states
        # In fp32 for backward's sake, which adds up all of a prefix's copies.
        source = states.float() if states.requires_grad else states
        return source.index_select(2, self._paths).to(states.dtype)

    @cached_property
    def _paths(self) -> Tensor:
        return torch.from_numpy(np.concatenate([segment.path for segment in self.segments])).to(self.device)

    @cached_property
    def _offsets(self) -> list[Tensor]:
        return [
            torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=self.device)
            for lengths in (self.query_lengths, self.key_lengths)
        ]


def _repeat_heads(states: Tensor, query: Tensor) -> Tensor:
    return states.repeat_interleave(query.shape[1] // states.shape[1], dim=1)


def _attend_to_end(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Iterator[Tensor]:
    """Causal attention for queries that are the last of the keys, a chunk of them at a time."""
    stop = key.shape[2] - query.shape[2]
    if not (stop or options.window or options.softcap):
        yield F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=options.scale)
        return
    window = options.window or key.shape[2]
    for chunk in query.split(QUERY_CHUNK, dim=2):
        start, stop = stop, stop + chunk.shape[2]
        first = max(0, start - window + 1)
        places = torch.arange(first, stop, device=query.device)
        behind = places[start - first :, None] - places  # [queries, keys]
        visible = (behind >= 0) & (behind < window)
        k, v = key[:, :, first:stop], value[:, :, first:stop]
        if options.softcap:
            scores = chunk.float() @ k.float().mT * (options.scale / options.softcap)
            scores = (scores.tanh() * options.softcap).masked_fill(~visible, -torch.inf)
            yield scores.softmax(-1).to(v.dtype) @ v
        else:
            yield F.scaled_dot_product_attention(chunk, k, v, attn_mask=visible, scale=options.scale)


@cache
def _varlen_takes_gqa() -> bool:
    return "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters
