"""Segment attention on a GPU: FlashAttention's variable-length kernel."""

import inspect
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import varlen

from padless.model.attention import Options
from padless.model.copying_attention import Group, repeat_heads
from padless.model.sinks import gradient_of_sinks, join_sinks_

WIDEST_HEAD = 256


def variable_length(group: Group, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
    """One FlashAttention call. With more keys than queries it aligns their ends, as a segment needs."""
    grouped = {"enable_gqa": True} if _varlen_takes_gqa() else {}
    if not grouped:
        key, value = repeat_heads(key, query), repeat_heads(value, query)
    states = [each[0].transpose(0, 1) for each in (query, key, value)]  # [tokens, heads, dim]
    sizes = *group.offsets, max(group.query_lengths), max(group.key_lengths)
    behind = options.window - 1 if options.window else -1
    if options.sinks is not None:
        return _WithSinks.apply(*states, options.sinks, sizes, options.scale, behind)[None]
    kernel: Any = varlen.varlen_attn  # its signature differs between the supported versions of torch
    return kernel(*states, *sizes, scale=options.scale, window_size=(behind, 0), **grouped)[None]


class _WithSinks(torch.autograd.Function):
    """On the operators under `varlen_attn`, whose own backward drops the gradient of the log-sum-exp."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor,
        sizes: tuple[Tensor, Tensor, int, int],
        scale: float,
        behind: int,
    ) -> Tensor:
        ctx.arguments = *sizes, 0.0, behind < 0  # no dropout; causal, unless the window says so
        ctx.options = {"scale": scale, "window_size_left": behind, "window_size_right": 0}
        output, logsumexp, *ctx.random_state, _ = torch.ops.aten._flash_attention_forward(
            query, key, value, *ctx.arguments, False, **ctx.options
        )
        join_sinks_(output, logsumexp.T, sinks)
        ctx.save_for_backward(query, key, value, output, logsumexp, sinks)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *states, output, logsumexp, sinks = ctx.saved_tensors
        of_states = torch.ops.aten._flash_attention_backward(
            gradient, *states, output, logsumexp, *ctx.arguments, *ctx.random_state, **ctx.options
        )
        return *of_states, gradient_of_sinks(gradient, output, logsumexp.T, sinks), None, None, None


@cache
def _varlen_takes_gqa() -> bool:
    return "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters
