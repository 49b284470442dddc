"""Segment attention on a CPU, with no mask and no copy of a shared prefix.

The row's attention matrix is a set of dense rectangles and causal triangles. Each goes through torch's
CPU flash kernel, and a query's blocks are merged by their log-sum-exp. Given the merged output and
log-sum-exp, the kernel's backward yields each block's exact share of the gradient.
"""

from bisect import bisect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from padless.kernels.cpu import matmul
from padless.kernels.logsumexp_merge import merge_sinks_, sinks_backward
from padless.layout.microbatch import Segment

LARGEST_TRIANGLE = 192  # the kernel takes 512 keys at a time, masked or not, so a larger one is halved


class AttentionTile(NamedTuple):
    queries: slice
    source: int  # which tensor holds its keys: the row's, or a stretch's of the past
    keys: slice
    causal: bool


def plan_tiles(segments: list[Segment], ends: list[int]) -> list[AttentionTile]:
    """A query's triangle comes first. Neighbours that read the same ancestor do so in one rectangle.

    `ends` has the place at which each tensor of keys ends.
    """
    blocks, readers = [], dict[range, list[slice]]()
    for segment in segments:
        own = slice(segment.span.start, segment.span.stop)
        blocks += _triangle(own)
        for ancestor in segment.ancestors:
            runs = readers.setdefault(ancestor, [])
            adjoins = runs and runs[-1].stop == own.start
            runs.append(slice(runs.pop().start, own.stop) if adjoins else own)
    for keys, runs in readers.items():
        source = bisect(ends, keys.start)
        first = keys.start - (ends[source - 1] if source else 0)
        blocks += [AttentionTile(run, source, slice(first, first + len(keys)), causal=False) for run in runs]
    return blocks


def _triangle(own: slice) -> list[AttentionTile]:
    if own.stop - own.start <= LARGEST_TRIANGLE:
        return [AttentionTile(own, 0, own, causal=True)]
    middle = (own.start + own.stop) // 2
    first, second = slice(own.start, middle), slice(middle, own.stop)
    return [*_triangle(first), *_triangle(second), AttentionTile(second, 0, first, causal=False)]


class CpuFlashAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        blocks: list[AttentionTile],
        scale: float,
        query: Tensor,
        sinks: Tensor | None,
        *states: Tensor,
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
            merge_sinks_(merged[0][0], merged[1][0], sinks)
        result = merged[0].to(query.dtype)
        ctx.save_for_backward(query, sinks, result, logsumexp, *states)
        ctx.blocks, ctx.scale = blocks, scale
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, sinks, output, logsumexp, *states = ctx.saved_tensors
        of_sinks = None if sinks is None else sinks_backward(gradient[0], output[0], logsumexp[0].T, sinks)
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
            if not causal and suits_onednn_backward(query[:, :, queries], block_keys):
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


# MERGED: The backward pass of a large rectangle of attention, where oneDNN has faster products than the kernel.

FEWEST_PAIRS = 2**16  # of a query and a key. Each new shape compiles three kernels
TILE = 512  # queries and keys at a time


def suits_onednn_backward(query: Tensor, key: Tensor) -> bool:  # [..., tokens, dim] each
    return query.shape[-2] * key.shape[-2] >= FEWEST_PAIRS and matmul.has_onednn(query)


def rectangle_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """As the flash kernel's, on `[key heads, their query heads, tokens, ...]`.

    The gradients of keys and values are already summed over the query heads, so that size is 1.
    """
    key, value = key[:, 0].contiguous(), value[:, 0].contiguous()
    of_query, of_key, of_value = (torch.zeros_like(each) for each in (query, key, value))
    linear, expected = matmul.onednn_linear, (gradient * output).sum(-1)
    for head in range(len(query)):
        for first in range(0, query.shape[2], TILE):
            rows = head, slice(None), slice(first, first + TILE)
            queries, pulls = (
                each.flatten(0, 1).contiguous() for each in (query[rows] * scale, gradient[rows])
            )
            less_logsumexp, less_expected = -logsumexp[rows].flatten(), -expected[rows].flatten()
            tiles = (each[head].split(TILE) for each in (key, value, of_key, of_value))
            for keys, values, of_keys, of_values in zip(*tiles):
                # [keys, queries], so that what a query subtracts is a product's bias.
                weights = linear(keys, queries, less_logsumexp).exp_()
                of_scores = linear(values, pulls, less_expected).mul_(weights)
                of_values += linear(weights, pulls.T)
                of_keys += linear(of_scores, queries.T)
                of_query[rows].add_(
                    linear(keys.T, of_scores.T).T.unflatten(0, (query.shape[1], -1)), alpha=scale
                )
    return of_query, of_key[:, None], of_value[:, None]
