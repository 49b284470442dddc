"""Decode attention over the paged KV cache, for one new token in each row.

`attention_metadata.py` builds the index tables and explains "pair". No shape depends on a tensor's values, so
a step can be a CUDA graph. Scores stay in fp32, as in training: in bf16 a score of 1,000 would be off by 2.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from padless.engines.local.attention_metadata import SEGMENT_ROWS, DecodeShape
from padless.engines.local.kv_cache import LayerKVCache, SlotMapping
from padless.kernels.attention import AttentionOptions


class PagedAttention:
    """The attention of one decode step, to be called for each layer in turn.

    Write a layer's new keys and values through `slot_mapping` before the call.
    """

    def __init__(self, shape: DecodeShape, metadata: Tensor, positions: Tensor) -> None:  # positions: [rows]
        size = 3 * shape.rows * shape.width
        self.shape, self.backend_metadata = shape, metadata[size:]
        self.first_slots, starts, capacity = metadata[:size].view(3, shape.rows, shape.width)
        self.distances = positions[:, None] - starts  # from each block's first token to the query
        self.visible = (self.distances + 1).minimum(capacity).clamp(min=0)  # tokens in each block
        last = (self.visible > 0).sum(1, keepdim=True) - 1
        self.slot_mapping = SlotMapping((self.first_slots + self.visible - 1).gather(1, last)[:, 0])
        self._backends: dict[tuple[object, ...], MatmulBackend | FlashBackend] = {}  # by kind of layer

    def __call__(self, query: Tensor, layer: LayerKVCache, options: AttentionOptions) -> Tensor:
        """Attend from `query`, `[1, query heads, rows, dim]`, and return `[1, rows, query heads, dim]`."""
        _, query_heads, rows, dim = query.shape
        kind = query_heads, layer.keys.shape, layer.values.shape, options.kind
        if kind not in self._backends:
            backend = MatmulBackend if self.shape.tiers else FlashBackend
            self._backends[kind] = backend(self, query_heads, layer, options)
        output = self._backends[kind](query.transpose(1, 2).reshape(-1, dim), layer, options.sinks)
        return output.view(1, rows, query_heads, -1)

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self.visible.device)


class MatmulBackend:
    """Paged attention in plain torch: batched matmuls block by block, and the softmax row by row.

    Indices, buffers and views are built once for all layers, because call overhead matters on a CPU.
    """

    def __init__(
        self, step: PagedAttention, query_heads: int, layer: LayerKVCache, options: AttentionOptions
    ) -> None:
        (rows, width, tiers, _), (blocks, heads, block_size, dim) = step.shape, layer.keys.shape
        self._options, queries, count = options, query_heads // heads, (step.shape.pairs + 1) * query_heads

        # `heads` counts KV heads, and `queries` the query heads that share each of them.
        # Indices between `[rows, heads, queries, width]` and a tier's `[blocks, heads, readers, queries]`.
        firsts, readers, reader_indices = step.backend_metadata.view(3, rows, 1, 1, width)
        indices = firsts * heads + step.arange(heads)[:, None, None] * readers + reader_indices
        self._by_row = (indices * queries + step.arange(queries)[:, None]).flatten()
        self._by_block = self._by_row.new_zeros(count)  # the results of unused pairs are never read
        self._by_block.scatter_(0, self._by_row, step.arange(rows * query_heads * width))
        self._sources, self._row_starts = self._by_block // width, step.arange(rows * query_heads) * width

        offsets = step.arange(block_size)
        masked = offsets >= step.visible[..., None]
        if options.window:
            masked |= offsets <= step.distances[..., None] - options.window
        self._mask = torch.where(masked, -torch.inf, 0.0).view(rows, 1, -1)
        self._row_shape = rows, query_heads, width * block_size

        def by_tier(inner: int, dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
            """Return a buffer `[pairs * query heads, inner]`, and each tier's view of it."""
            buffer = step.visible.new_zeros(count, inner, dtype=dtype)  # the spare pair stays zero
            parts = buffer.split([*(t.blocks * t.max_readers * query_heads for t in tiers), query_heads])
            return buffer, [part.view(tier.blocks * heads, -1, inner) for tier, part in zip(tiers, parts)]

        self._queries, self._scores = by_tier(dim, torch.float32), by_tier(block_size, torch.float32)
        self._weights = by_tier(block_size, layer.values.dtype)
        self._outputs = by_tier(layer.values.shape[3], layer.values.dtype)
        self._matrices = [*(tier.blocks * heads for tier in tiers), (blocks - step.shape.blocks) * heads]

    def __call__(self, query: Tensor, layer: LayerKVCache, sinks: Tensor | None) -> Tensor:
        """Return the attention output for `query`. Both are `[rows * query heads, dim]`."""
        scale, softcap = self._options.scale, self._options.softcap
        torch.index_select(query.float(), 0, self._sources, out=self._queries[0])
        keys = layer.keys.flatten(0, 1).mT.split_with_sizes(self._matrices)
        for queries, blocks, out in zip(self._queries[1], keys, self._scores[1]):
            torch.bmm(queries, blocks.float(), out=out)

        scores = self._scores[0].index_select(0, self._by_row).view(self._row_shape)
        if softcap:
            scores, scale = torch.tanh(scores * (scale / softcap)), softcap
        by_row = _softmax(torch.add(self._mask, scores, alpha=scale), sinks).to(query.dtype)
        torch.index_select(by_row.view(-1, layer.keys.shape[2]), 0, self._by_block, out=self._weights[0])

        values = layer.values.flatten(0, 1).split_with_sizes(self._matrices)
        for weights, blocks, out in zip(self._weights[1], values, self._outputs[1]):
            torch.bmm(weights, blocks, out=out)
        return F.embedding_bag(self._by_row, self._outputs[0], self._row_starts, mode="sum")


class FlashBackend:
    """Paged attention on FlashAttention's varlen kernel, with a segment for each piece of a block.

    A row's pieces are merged by their log-sum-exp. FlashAttention's own `block_table` argument would read a
    shared block once for each row, and cannot skip the rest of a partly used one.
    """

    def __init__(
        self, step: PagedAttention, query_heads: int, layer: LayerKVCache, options: AttentionOptions
    ) -> None:
        (rows, width, _, segments), heads = step.shape, layer.keys.shape[1]
        self._scale, self._queries = options.scale, query_heads // heads
        pairs, entries, firsts = step.backend_metadata.split([rows * width, step.shape.pairs, segments + 1])

        # Indices between `[rows, heads, queries, width]` and `[pairs, queries, heads]`.
        head, query = step.arange(heads), step.arange(self._queries)[:, None]
        by_row = (pairs.view(rows, 1, 1, width) * self._queries + query) * heads + head[:, None, None]
        self._by_row, self._filled = by_row.view(rows, query_heads, width), step.visible[:, None] > 0
        self._sources = (((entries // width)[:, None, None] * heads + head) * self._queries + query).flatten()

        leaders = entries[firsts.clamp(max=step.shape.pairs - 1)]  # a padding segment has no queries
        self._starts = (firsts * self._queries).int(), step.first_slots.flatten()[leaders].int()
        self._lengths = step.visible.flatten()[leaders[:-1]].int()

    def __call__(self, query: Tensor, layer: LayerKVCache, sinks: Tensor | None) -> Tensor:
        """Return the attention output for `query`. Both are `[rows * query heads, dim]`."""
        _, heads, block_size, dim = layer.keys.shape
        # The operator under `varlen_attn`, which does not pass `seqused_k` on in torch 2.11.
        output, logsumexp, *_ = torch.ops.aten._flash_attention_forward(
            query.index_select(0, self._sources).view(-1, heads, dim),
            layer.keys.transpose(1, 2).flatten(0, 1),  # [slots, kv heads, dim]
            layer.values.transpose(1, 2).flatten(0, 1),
            *self._starts,
            SEGMENT_ROWS * self._queries,
            block_size,
            dropout_p=0.0,
            is_causal=False,
            return_debug_mask=False,
            scale=self._scale,
            seqused_k=self._lengths,
        )
        # The kernel's log-sum-exp over no keys is +inf.
        shares = _softmax(logsumexp.T.flatten()[self._by_row].where(self._filled, -torch.inf), sinks)
        by_row, shares = self._by_row.flatten(0, 1), shares.to(query.dtype).flatten(0, 1)
        return F.embedding_bag(by_row, output.view(-1, dim), mode="sum", per_sample_weights=shares)


def _softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Return the softmax of fp32 `[rows, query heads, keys]` scores, less the attention sinks' share."""
    if sinks is None:
        return scores.softmax(-1)
    return scores.softmax(-1) * (scores.logsumexp(-1) - sinks).sigmoid()[..., None]
