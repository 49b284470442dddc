"""Attention over a packed row, at the cost of its segments and never of the row's square."""

import inspect
import warnings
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

from padless.errors import first_line
from padless.layout.inputs import Segment
from padless.model.attention import Options
from padless.model.cpu_attention import BlockAttention, blocks_of

QUERY_CHUNK = 512  # bounds the masks of the portable kernel


class SegmentAttention:
    """The `Attender` of one microbatch. It picks the fastest kernel that implements a layer's options."""

    def __init__(self, segments: list[Segment], device: torch.device) -> None:
        self.segments = sorted((s for s in segments if s.own), key=lambda segment: segment.own.start)
        self.device = device
        self.query_lengths = [len(segment.own) for segment in self.segments]
        self.key_lengths = [len(s.own) + sum(map(len, s.ancestors)) for s in self.segments]
        self.shares = self.key_lengths != self.query_lengths
        self.blocks = blocks_of(self.segments)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        if options.window and options.window >= max(self.key_lengths):
            options = options._replace(window=None)
        kernel = self.portable
        if not options.softcap and key.shape[-1] == value.shape[-1]:
            if query.is_cpu and not options.window:
                return BlockAttention.apply(query, key, value, self.blocks, options.scale)
            if (
                query.is_cuda
                and query.itemsize == 2
                and varlen_works(query.device, query.dtype, key.shape[-1])
            ):
                kernel = self.variable_length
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
            scores = torch.tanh(chunk @ k.mT * (options.scale / options.softcap)) * options.softcap
            yield scores.masked_fill(~visible, -torch.inf).softmax(-1, dtype=torch.float32).to(v.dtype) @ v
        else:
            yield F.scaled_dot_product_attention(chunk, k, v, attn_mask=visible, scale=options.scale)


@cache
def _varlen_takes_gqa() -> bool:
    return "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters


@cache
def varlen_works(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """Whether the one-call kernel runs here and agrees with the portable one, gradients included."""
    segments = [Segment(range(40), ()), Segment(range(40, 47), (range(25),)), Segment(range(47, 64), ())]
    attend = SegmentAttention(segments, device)
    generator = torch.Generator().manual_seed(0)
    states = [
        torch.randn(1, heads, 64, head_dim, generator=generator).to(device, dtype) for heads in (4, 2, 2)
    ]

    def results(kernel: Any, precision: torch.dtype, window: int | None) -> Tensor:
        inputs = [tensor.detach().to(precision).requires_grad_() for tensor in states]
        output = kernel(*inputs, Options(head_dim**-0.5, window))
        gradients = torch.autograd.grad(output.square().sum(), inputs)
        return torch.cat([tensor.detach().float().flatten() for tensor in (output, *gradients)])

    # The hooks keep these tensors out of a gradient checkpoint that may be recording around this call.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        for window in (None, 9):
            expected = results(attend.portable, torch.float32, window)
            try:
                actual = results(attend.variable_length, dtype, window)
                if not (actual - expected).norm() < 0.03 * expected.norm():
                    raise ValueError("its results differ from the portable kernel's")
            except (RuntimeError, TypeError, ValueError) as error:
                reason = first_line(error)
                warnings.warn(f"Attending one segment at a time, without varlen_attn: {reason}", stacklevel=1)
                return False
    return True
