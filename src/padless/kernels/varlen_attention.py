"""Segment attention on a GPU: several calls of FlashAttention's varlen kernel, merged by log-sum-exp.

`varlen_plan.py` decides which queries and keys go into each call.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from padless.kernels.attention import AttentionOptions, concat, split_keys_and_values
from padless.kernels.logsumexp_merge import merge_logsumexp_, merge_output_, merge_sinks_, sinks_backward
from padless.kernels.varlen_plan import VarlenCall, VarlenPlan

MAX_HEAD_DIM = 256
MAX_BF16_CALLS = 3  # the gradients of up to this many calls are added in bf16, and those of more in fp32


class VarlenAttention(torch.autograd.Function):
    """Runs a `VarlenPlan`. Inputs are `[1, heads, tokens, dim]`, and the output is `[1, tokens, heads, dim]`.

    `kv` is the row's keys, the keys of each cached span, and then the values in the same order. It calls the
    aten operators directly, because the backward of torch's `varlen_attn` drops the log-sum-exp's gradient.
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

        num_causal = sum(call.causal for call in plan.calls)
        outputs, logsumexps = zip(*results[:num_causal])
        output = concat(outputs, 0)  # [tokens, heads, dim]
        logsumexp = concat(logsumexps, 1).T  # [tokens, heads]
        for call, (part, part_logsumexp) in zip(plan.calls[num_causal:], results[num_causal:]):
            rows = call.queries
            rows_output, rows_logsumexp = rows.gather(output), rows.gather(logsumexp)
            merge_output_(rows_output, rows_logsumexp, part, part_logsumexp.T, in_fp32=False)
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
                # Copies, because a view would keep the entire gradient alive as long as any span is cached.
                parts = grads[source].split([member.shape[2] for member in members])
                grad_kv += [part.to(query.dtype, copy=len(members) > 1) for part in parts]
        grad_q, *grad_kv = (grad.transpose(0, 1)[None] for grad in (grads[q].to(query.dtype), *grad_kv))
        grad_sinks = None if sinks is None else sinks_backward(grad_output, output, logsumexp, sinks)
        return None, None, grad_q, grad_sinks, *grad_kv


def _to_token_major(states: Tensor) -> Tensor:
    """View `[1, heads, tokens, dim]` as `[tokens, heads, dim]`."""
    return states[0].transpose(0, 1)


def _build_sources(kv: Sequence[Tensor], plan: VarlenPlan) -> list[list[Tensor]]:
    """Return the tensors that `VarlenCall.source` indexes: a list for keys, and a list for values."""
    return [
        [concat([_to_token_major(x) for x in members], 0) for members in _group_by_source(tensors, plan)]
        for tensors in split_keys_and_values(kv)
    ]


def _group_by_source(tensors: Sequence[Tensor], plan: VarlenPlan) -> list[Sequence[Tensor]]:
    """Group the row's tensor, which comes first, and the cached spans' tensors into one source or two."""
    return [tensors] if plan.single_source or len(tensors) == 1 else [tensors[:1], tensors[1:]]


def _kernel_arguments(call: VarlenCall, options: AttentionOptions) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the positional and keyword arguments that the forward and the backward kernel have in common.

    With more keys than queries the kernel aligns their ends, which is what a segment needs.
    """
    dropout, is_causal = 0.0, call.causal and not options.window  # a window's right size of 0 is causal
    args = call.cu_seqlens_q, call.cu_seqlens_k, call.max_seqlen_q, call.max_seqlen_k, dropout, is_causal
    return args, {
        "scale": options.scale,
        "window_size_left": options.window - 1 if options.window else -1,
        "window_size_right": 0 if call.causal else -1,
    }
