"""Segment attention on a CPU, with no mask and no copy of a shared prefix.

The row's attention matrix is a set of dense rectangles and causal triangles. Each goes through torch's
CPU flash kernel, and a query's blocks are merged by their log-sum-exp. Given the merged output and
log-sum-exp, the kernel's backward yields each block's exact share of the gradient.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from padless.layout.inputs import Segment


class Block(NamedTuple):
    queries: slice
    keys: slice
    causal: bool


def blocks_of(segments: list[Segment]) -> list[Block]:
    """Triangles first. Neighbours that read the same ancestor do so in one rectangle."""
    triangles, readers = [], dict[range, list[slice]]()
    for segment in segments:
        own = slice(segment.own.start, segment.own.stop)
        triangles.append(Block(own, own, causal=True))
        for ancestor in segment.ancestors:
            runs = readers.setdefault(ancestor, [])
            adjoins = runs and runs[-1].stop == own.start
            runs.append(slice(runs.pop().start, own.stop) if adjoins else own)
    return triangles + [
        Block(run, slice(keys.start, keys.stop), causal=False)
        for keys, runs in readers.items()
        for run in runs
    ]


class BlockAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[Block], scale: float
    ) -> Tensor:
        _, heads, width, dim = query.shape
        output = torch.empty(1, width, heads, dim).transpose(1, 2)  # fp32 while blocks are merged
        logsumexp = torch.empty(1, width, heads).transpose(1, 2)
        for queries, keys, causal in blocks:
            part, part_logsumexp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                query[:, :, queries], key[:, :, keys], value[:, :, keys], 0.0, causal, scale=scale
            )
            if causal:
                output[:, :, queries], logsumexp[:, :, queries] = part, part_logsumexp
            else:
                so_far = logsumexp[:, :, queries]
                output[:, :, queries].lerp_(part.float(), (part_logsumexp - so_far).sigmoid_()[..., None])
                so_far.copy_(torch.logaddexp(so_far, part_logsumexp))
        result = output.transpose(1, 2).to(query.dtype)  # [1, width, heads, dim]
        ctx.save_for_backward(query, key, value, result, logsumexp)
        ctx.blocks, ctx.scale = blocks, scale
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, logsumexp = ctx.saved_tensors
        totals = [torch.empty_like(states, dtype=torch.float32) for states in (query, key, value)]
        # The kernel gives each thread whole key heads, which are few. So every query head gets its own view.
        by_key_head = (key.shape[1], query.shape[1] // key.shape[1])
        gradient, query, output, logsumexp, of_query = (  # [key heads, their query heads, width, ...]
            tensor[0].unflatten(0, by_key_head)
            for tensor in (gradient.transpose(1, 2), query, output.transpose(1, 2), logsumexp, totals[0])
        )
        key, value = (states[0, :, None].expand(*by_key_head, -1, -1) for states in (key, value))
        for queries, keys, causal in ctx.blocks:
            to_query, *to_keys = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                gradient[:, :, queries],
                query[:, :, queries],
                key[:, :, keys],
                value[:, :, keys],
                output[:, :, queries],
                logsumexp[:, :, queries],
                0.0,
                causal,
                scale=ctx.scale,
            )
            places = (of_query[:, :, queries], *(total[0, :, keys] for total in totals[1:]))
            parts = (to_query, *(part.sum(1, dtype=torch.float32) for part in to_keys))
            for place, part in zip(places, parts):
                # The triangles come first and tile the row, so they fill every place.
                place.copy_(part) if causal else place.add_(part)
        return *(total.to(query.dtype) for total in totals), None, None
