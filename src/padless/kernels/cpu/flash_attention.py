"""CPU attention over a packed row, without an attention mask and without copying shared prefixes.

The nonzero part of the attention matrix is covered with tiles: causal triangles for a sequence's own tokens,
and dense rectangles for its shared prefix. Each tile goes through torch's CPU flash kernel, and each query's
results are merged by their log-sum-exp.
"""

from bisect import bisect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from padless.kernels.attention import (
    merge_logsumexp_,
    merge_sinks_,
    sinks_backward,
    spans_within,
    split_keys_and_values,
)
from padless.kernels.cpu import matmul
from padless.layout.microbatch import Segment

LARGEST_TRIANGLE = 192  # the kernel computes 512 keys at a time, masked or not, so larger ones are halved
# The backward pass of an unmasked block of attention uses oneDNN only if it has at least this many scores
# (queries times keys), because oneDNN compiles three kernels for each new shape.
MIN_ONEDNN_SCORES = 2**16
ONEDNN_CHUNK = 512  # queries and keys at a time in that backward


class AttentionTile(NamedTuple):
    """A block of a packed row's attention matrix: a dense rectangle, or a triangle if `causal`."""

    queries: slice
    source: int  # which tensor holds the keys: 0 for the row's, and then one for each cached span
    keys: slice
    causal: bool


def plan_tiles(segments: list[Segment], source_ends: list[int], images: list[range]) -> list[AttentionTile]:
    """Cover a packed row's attention matrix with tiles, which are dense rectangles or causal triangles.

    A query's tile on the diagonal is listed before that query's other tiles. Adjacent sequences with the same
    prefix share one rectangle for that prefix. Keys come in several tensors: the packed row's, and then one
    for each prefix that an earlier microbatch computed. `source_ends` has those tensors' cumulative lengths.
    `images` are the spans in which attention goes both ways.
    """
    tiles: list[AttentionTile] = []
    queries_by_ancestor: dict[range, list[slice]] = {}
    for segment in segments:
        queries = slice(segment.span.start, segment.span.stop)
        tiles += _tile_triangle(segment.span, spans_within(images, segment.span))
        for ancestor in segment.ancestors:
            runs = queries_by_ancestor.setdefault(ancestor, [])
            if runs and runs[-1].stop == queries.start:
                runs[-1] = slice(runs[-1].start, queries.stop)
            else:
                runs.append(queries)
    for ancestor, runs in queries_by_ancestor.items():
        source = bisect(source_ends, ancestor.start)
        start = ancestor.start - (source_ends[source - 1] if source else 0)
        keys = slice(start, start + len(ancestor))
        tiles += [AttentionTile(run, source, keys, causal=False) for run in runs]
    return tiles


def _tile_triangle(span: range, images: list[range]) -> list[AttentionTile]:
    """Return tiles for attention within `span`, which is causal except in `images`.

    An image is a dense square, and short text is a triangle. Anything else is halved, with a rectangle for
    the second half's attention to the first.
    """
    start, stop = span.start, span.stop
    if images == [span] or (not images and len(span) <= LARGEST_TRIANGLE):
        return [AttentionTile(slice(start, stop), 0, slice(start, stop), causal=not images)]
    edges = [edge for image in images for edge in (image.start, image.stop) if start < edge < stop]
    middle = edges[len(edges) // 2] if edges else (start + stop) // 2
    halves = range(start, middle), range(middle, stop)
    tiles = [tile for half in halves for tile in _tile_triangle(half, spans_within(images, half))]
    return [*tiles, AttentionTile(slice(middle, stop), 0, slice(start, middle), causal=False)]


class CpuFlashAttention(torch.autograd.Function):
    """Attention over a packed row, computed one tile (block of the attention matrix) at a time.

    Inputs are `[1, heads, tokens, dim]`, and the output is `[1, tokens, heads, dim]`. `kv` is the packed
    row's keys, the keys of each prefix that an earlier microbatch cached, and then the values in the same
    order.
    """

    @staticmethod
    def forward(
        ctx: Any, tiles: list[AttentionTile], scale: float, query: Tensor, sinks: Tensor | None, *kv: Tensor
    ) -> Tensor:
        (_, heads, width, dim), (keys, values) = query.shape, split_keys_and_values(kv)
        token_major = torch.empty(1, width, heads, dim), torch.empty(1, width, heads)  # in fp32
        output, logsumexp = (tensor.transpose(1, 2) for tensor in token_major)
        for rows, source, columns, causal in tiles:
            key, value = keys[source][:, :, columns], values[source][:, :, columns]
            part, part_logsumexp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                query[:, :, rows], key, value, 0.0, causal, scale=scale
            )
            if rows == columns and not source:  # the diagonal comes first
                output[:, :, rows], logsumexp[:, :, rows] = part, part_logsumexp
            else:
                rows_logsumexp = logsumexp[:, :, rows]
                weight = (part_logsumexp - rows_logsumexp).sigmoid_()
                output[:, :, rows].lerp_(part.float(), weight[..., None])
                merge_logsumexp_(rows_logsumexp, part_logsumexp)
        if sinks is not None:
            merge_sinks_(token_major[0][0], token_major[1][0], sinks)
        result = token_major[0].to(query.dtype)
        ctx.save_for_backward(query, sinks, result, logsumexp, *kv)
        ctx.tiles, ctx.scale = tiles, scale
        return result

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, sinks, output, logsumexp, *kv = ctx.saved_tensors
        grad_sinks = None
        if sinks is not None:
            grad_sinks = sinks_backward(grad_output[0], output[0], logsumexp[0].T, sinks)
        grads = [torch.zeros_like(tensor, dtype=torch.float32) for tensor in (query, *kv)]
        grad_keys, grad_values = split_keys_and_values(grads[1:])
        # torch's kernel parallelises over KV heads, of which there are few. To use more threads, give each
        # query head its own view of its keys: all tensors become `[KV heads, query heads per KV head, tokens,
        # ...]`.
        head_shape = kv[0].shape[1], query.shape[1] // kv[0].shape[1]
        grad_output, query, output, logsumexp, grad_q = (
            tensor[0].unflatten(0, head_shape)
            for tensor in (grad_output.transpose(1, 2), query, output.transpose(1, 2), logsumexp, grads[0])
        )
        keys, values = split_keys_and_values([x[0, :, None].expand(*head_shape, -1, -1) for x in kv])
        for rows, source, columns, causal in ctx.tiles:
            key, value = keys[source][:, :, columns], values[source][:, :, columns]
            q = query[:, :, rows]
            tile = grad_output[:, :, rows], q, key, value, output[:, :, rows], logsumexp[:, :, rows]
            if not causal and q.shape[2] * key.shape[2] >= MIN_ONEDNN_SCORES and matmul.has_onednn(q):
                tile_grads = _onednn_rectangle_backward(*tile, scale=ctx.scale)
            else:
                tile_grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                    *tile, 0.0, causal, scale=ctx.scale
                )
            grad_q[:, :, rows].add_(tile_grads[0])
            grad_keys[source][0, :, columns].add_(tile_grads[1].sum(1, dtype=torch.float32))
            grad_values[source][0, :, columns].add_(tile_grads[2].sum(1, dtype=torch.float32))
        grad_q, *grad_kv = (grad.to(query.dtype) for grad in grads)
        return None, None, grad_q, grad_sinks, *grad_kv


def _onednn_rectangle_backward(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the q, k and v gradients of one unmasked block of attention, using oneDNN's faster matmuls.

    Tensors are `[KV heads, query heads per KV head, tokens, ...]`. The gradients of keys and values are
    already summed over the query heads, so their second dimension is 1.
    """
    key, value = key[:, 0].contiguous(), value[:, 0].contiguous()
    grad_q, grad_k, grad_v = (torch.zeros_like(tensor) for tensor in (query, key, value))
    linear = matmul.onednn_linear
    delta = (grad_output * output).sum(-1)  # the term that softmax's backward subtracts, for each query
    for head in range(len(query)):
        for start in range(0, query.shape[2], ONEDNN_CHUNK):
            rows = head, slice(None), slice(start, start + ONEDNN_CHUNK)
            q, grad_o = (x.flatten(0, 1).contiguous() for x in (query[rows] * scale, grad_output[rows]))
            neg_logsumexp, neg_delta = -logsumexp[rows].flatten(), -delta[rows].flatten()
            chunks = (tensor[head].split(ONEDNN_CHUNK) for tensor in (key, value, grad_k, grad_v))
            for k, v, grad_k_chunk, grad_v_chunk in zip(*chunks):
                # Scores are laid out as `[keys, queries]`, so that subtracting each query's log-sum-exp or
                # delta can be the bias of the matmul.
                probabilities = linear(k, q, neg_logsumexp).exp_()
                grad_scores = linear(v, grad_o, neg_delta).mul_(probabilities)
                grad_v_chunk += linear(probabilities, grad_o.T)
                grad_k_chunk += linear(grad_scores, q.T)
                grad_q[rows].add_(
                    linear(k.T, grad_scores.T).T.unflatten(0, (query.shape[1], -1)), alpha=scale
                )
    return grad_q, grad_k[:, None], grad_v[:, None]
