"""Segment attention on a CPU, with no mask and no copy of a shared prefix.

The row's attention matrix is a set of dense rectangles and causal triangles. Each goes through torch's
CPU flash kernel, and a query's blocks are merged by their log-sum-exp. Given the merged output and
log-sum-exp, the kernel's backward yields each block's exact share of the gradient.
"""

from bisect import bisect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from padless.layout.inputs import Segment
from padless.model.cpu_rectangles import rectangle_backward, suits_products
from padless.model.sinks import gradient_of_sinks, join_sinks_

LARGEST_TRIANGLE = 192  # the kernel takes 512 keys at a time, masked or not, so a larger one is halved


class Block(NamedTuple):
    queries: slice
    source: int  # which tensor holds its keys: the row's, or a stretch's of the past
    keys: slice
    causal: bool


def blocks_of(segments: list[Segment], ends: list[int]) -> list[Block]:
    """A query's triangle comes first. Neighbours that read the same ancestor do so in one rectangle.

    `ends` has the place at which each tensor of keys ends.
    """
    blocks, readers = [], dict[range, list[slice]]()
    for segment in segments:
        own = slice(segment.own.start, segment.own.stop)
        blocks += _triangle(own)
        for ancestor in segment.ancestors:
            runs = readers.setdefault(ancestor, [])
            adjoins = runs and runs[-1].stop == own.start
            runs.append(slice(runs.pop().start, own.stop) if adjoins else own)
    for keys, runs in readers.items():
        source = bisect(ends, keys.start)
        first = keys.start - (ends[source - 1] if source else 0)
        blocks += [Block(run, source, slice(first, first + len(keys)), causal=False) for run in runs]
    return blocks


def _triangle(own: slice) -> list[Block]:
    if own.stop - own.start <= LARGEST_TRIANGLE:
        return [Block(own, 0, own, causal=True)]
    middle = (own.start + own.stop) // 2
    first, second = slice(own.start, middle), slice(middle, own.stop)
    return [*_triangle(first), *_triangle(second), Block(second, 0, first, causal=False)]


class BlockAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, blocks: list[Block], scale: float, query: Tensor, sinks: Tensor | None, *states: Tensor
    ) -> Tensor:
        """`states` are each source's keys, and then each one's values."""
        (_, heads, width, dim), sources = query.shape, len(states) // 2
        merged = torch.empty(1, width, heads, dim), torch.empty(1, width, heads)  # in fp32
        output, logsumexp = (each.transpose(1, 2) for each in merged)
        for queries, source, keys, causal in blocks:
            key, value = (each[:, :, keys] for each in states[source::sources])
            part, part_logsumexp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                query[:, :, queries], key, value, 0.0, causal, scale=scale
            )
            if causal:
                output[:, :, queries], logsumexp[:, :, queries] = part, part_logsumexp
            else:
                so_far = logsumexp[:, :, queries]
                output[:, :, queries].lerp_(part.float(), (part_logsumexp - so_far).sigmoid_()[..., None])
                so_far.copy_(torch.logaddexp(so_far, part_logsumexp))
        if sinks is not None:
            join_sinks_(merged[0][0], merged[1][0], sinks)
        result = merged[0].to(query.dtype)
        ctx.save_for_backward(query, sinks, result, logsumexp, *states)
        ctx.blocks, ctx.scale = blocks, scale
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, sinks, output, logsumexp, *states = ctx.saved_tensors
        of_sinks = None if sinks is None else gradient_of_sinks(gradient[0], output[0], logsumexp[0].T, sinks)
        totals = [torch.zeros_like(each, dtype=torch.float32) for each in (query, *states)]
        # The kernel gives each thread whole key heads, which are few. So every query head gets its own view.
        by_key_head, sources = (states[0].shape[1], query.shape[1] // states[0].shape[1]), len(states) // 2
        gradient, query, output, logsumexp, of_query = (  # [key heads, their query heads, width, ...]
            tensor[0].unflatten(0, by_key_head)
            for tensor in (gradient.transpose(1, 2), query, output.transpose(1, 2), logsumexp, totals[0])
        )
        states = [each[0, :, None].expand(*by_key_head, -1, -1) for each in states]
        for queries, source, keys, causal in ctx.blocks:
            block_keys, block_values = (each[:, :, keys] for each in states[source::sources])
            block = (
                gradient[:, :, queries],
                query[:, :, queries],
                block_keys,
                block_values,
                output[:, :, queries],
                logsumexp[:, :, queries],
            )
            if not causal and suits_products(query[:, :, queries], block_keys):
                to_query, *to_keys = rectangle_backward(*block, scale=ctx.scale)
            else:
                to_query, *to_keys = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                    *block, 0.0, causal, scale=ctx.scale
                )
            of_query[:, :, queries].add_(to_query)
            for total, part in zip(totals[1 + source :: sources], to_keys):
                total[0, :, keys].add_(part.sum(1, dtype=torch.float32))
        of_query, *of_states = (total.to(query.dtype) for total in totals)
        return None, None, of_query, of_sinks, *of_states
