"""Segment attention on a GPU: FlashAttention's variable-length kernel, its calls merged by log-sum-exp.

Given the merged output and log-sum-exp, the kernel's backward yields each call's exact share of the gradient.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from padless.kernels.attention import AttentionOptions
from padless.kernels.logsumexp_merge import merge_sinks_, sinks_backward
from padless.kernels.sdpa_attention import concat
from padless.kernels.varlen_plan import VarlenCall, VarlenPlan

MAX_HEAD_DIM = 256
FEW_CALLS = 3  # whose gradients may add up in bf16


class VarlenAttention(torch.autograd.Function):
    """On the operators under torch's `varlen_attn`, whose backward drops the gradient of the log-sum-exp."""

    @staticmethod
    def forward(
        ctx: Any,
        plan: VarlenPlan,
        options: AttentionOptions,
        query: Tensor,
        sinks: Tensor | None,
        *states: Tensor,
    ) -> Tensor:
        """`states` are the row's keys, those of each stretch of its past, and then their values."""
        queries, (keys, values) = _by_token(query), _sources(states, plan)
        ctx.plan, ctx.options, results = plan, options, []
        for call in plan.calls:
            arguments, named = _arguments(call, options)
            part, part_logsumexp, *ctx.random_state, _ = torch.ops.aten._flash_attention_forward(
                call.queries.of(queries),
                *(call.keys.of(each[call.source]) for each in (keys, values)),
                *arguments,
                False,
                **named,
            )
            results.append((part, part_logsumexp))
        causal = sum(call.causal for call in plan.calls)
        outputs, logsumexps = zip(*results[:causal])
        output = concat(outputs, 0)  # [tokens, heads, dim]
        logsumexp = concat(logsumexps, 1).T  # [tokens, heads]
        for call, (part, part_logsumexp) in zip(plan.calls[causal:], results[causal:]):
            so_far, its_logsumexp = call.queries.of(output), call.queries.of(logsumexp)
            lead = (part_logsumexp.T - its_logsumexp)[..., None]
            call.queries.put(output, so_far.mul_((-lead).sigmoid_()).addcmul_(part, lead.sigmoid_()))
            call.queries.put(logsumexp, its_logsumexp.copy_(torch.logaddexp(its_logsumexp, part_logsumexp.T)))
        if sinks is not None:
            merge_sinks_(output, logsumexp, sinks)
        ctx.save_for_backward(query, sinks, output, logsumexp, *states)
        return output[None]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, sinks, output, logsumexp, *states = ctx.saved_tensors
        queries, (keys, values), gradient = _by_token(query), _sources(states, ctx.plan), gradient[0]
        dtype = query.dtype if len(ctx.plan.calls) <= FEW_CALLS else torch.float32
        totals: dict[Tensor, Tensor] = {}  # the gradient of the queries, and of each source
        for call in ctx.plan.calls:
            arguments, named = _arguments(call, ctx.options)
            read = (call.queries, queries), (call.keys, keys[call.source]), (call.keys, values[call.source])
            parts = torch.ops.aten._flash_attention_backward(
                call.queries.of(gradient),
                *(rows.of(whole) for rows, whole in read),
                call.queries.of(output),
                call.queries.of(logsumexp).T.contiguous(),
                *arguments,
                *ctx.random_state,
                **named,
            )
            for (rows, whole), part in zip(read, parts):
                totals[whole] = rows.add(totals.get(whole), part, len(whole), dtype)
        of_states = []
        for sources, tensors in zip((keys, values), _halves(states)):
            for source, members in zip(sources, _members(tensors, ctx.plan)):
                # Copies, because a view would keep the whole alive for as long as any stretch is kept.
                parts = totals[source].split([each.shape[2] for each in members])
                of_states += [part.to(query.dtype, copy=len(members) > 1) for part in parts]
        of_query, *of_states = (
            x.transpose(0, 1)[None] for x in (totals[queries].to(query.dtype), *of_states)
        )
        of_sinks = None if sinks is None else sinks_backward(gradient, output, logsumexp, sinks)
        return None, None, of_query, of_sinks, *of_states


def _by_token(states: Tensor) -> Tensor:  # [1, heads, tokens, dim] to [tokens, heads, dim]
    return states[0].transpose(0, 1)


def _sources(states: Sequence[Tensor], plan: VarlenPlan) -> list[list[Tensor]]:
    """The tensors that the calls take their keys from, and those for their values."""
    return [
        [concat([_by_token(each) for each in members], 0) for members in _members(tensors, plan)]
        for tensors in _halves(states)
    ]


def _halves(states: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    return states[: len(states) // 2], states[len(states) // 2 :]


def _members(tensors: Sequence[Tensor], plan: VarlenPlan) -> list[Sequence[Tensor]]:
    """Of each source, given the row's tensor and then the past's."""
    return [tensors] if plan.joins_past or len(tensors) == 1 else [tensors[:1], tensors[1:]]


def _arguments(call: VarlenCall, options: AttentionOptions) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """With more keys than queries the kernel aligns their ends, as a segment needs."""
    left, right = options.window - 1 if options.window else -1, 0 if call.causal else -1
    no_dropout, is_causal = 0.0, call.causal and not options.window  # a window says so by itself
    named = {"scale": options.scale, "window_size_left": left, "window_size_right": right}
    return (*call.sizes, no_dropout, is_causal), named
