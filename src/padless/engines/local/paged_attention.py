"""Decode attention over the paged KV cache. `attention_metadata.py` builds the tables that it reads by.

Attention runs block by block, so a block is read once, in place, for all the requests that share it. Each
running request is one row of the batch. A "pair" is one block together with one request that reads it.

No shape depends on a tensor's values, so a step can be a CUDA graph. Scores stay in fp32, as in training: in
bf16 a score of 1,000 would be off by 2.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from padless.engines.local.attention_metadata import SEGMENT_ROWS, AttentionShape
from padless.engines.local.kv_cache import FLASH_PAGE, LayerKVCache, SlotMapping
from padless.kernels.attention import AttentionOptions
from padless.model.compile import Compiler, call_compiled, keep_sizes_static


class PagedAttention:
    """Paged attention for one decode step. Build it once, and call it for all layers of one `LayerGroup`.

    Before calling it, store the layer's new keys and values in the KV cache with `slot_mapping.write`.
    """

    def __init__(
        self,
        shape: AttentionShape,
        metadata: Tensor,
        positions: Tensor,  # [rows]
        compiler: Compiler | None = None,
        split_kv: bool = False,  # whether FlashAttention runs its split-KV kernel
    ) -> None:
        size = 3 * shape.rows * shape.width
        self.shape, self.backend_metadata = shape, metadata[size:]
        self.compiler, self.split_kv = compiler, split_kv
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
    """Paged attention in pure PyTorch: batched matmuls over KV-cache blocks, and a softmax for each request.

    Indices, buffers and views are built once for all layers, because call overhead matters on a CPU.
    """

    def __init__(
        self, step: PagedAttention, query_heads: int, layer: LayerKVCache, options: AttentionOptions
    ) -> None:
        (rows, width, _, _, tiers), (blocks, heads, block_size, dim) = step.shape, layer.keys.shape
        self._options, queries, count = options, query_heads // heads, (step.shape.pairs + 1) * query_heads

        # `heads` counts KV heads, and `queries` the query heads that share each of them. The indices below
        # convert between the softmax's order, `[rows, heads, queries, width]`, and the matmuls' order,
        # `[blocks, heads, readers, queries]`.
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
            """Allocate a buffer with `inner` values per query head for each KV block that a request reads.

            Returns the buffer, and the part of it that each batched matmul writes.
            """
            buffer = step.visible.new_zeros(count, inner, dtype=dtype)  # the spare pair stays zero
            parts = buffer.split([*(t.blocks * t.max_readers * query_heads for t in tiers), query_heads])
            return buffer, [part.view(tier.blocks * heads, -1, inner) for tier, part in zip(tiers, parts)]

        self._queries = by_tier(dim, torch.float32 if layer.keys.is_cpu else layer.keys.dtype)
        self._scores = by_tier(block_size, torch.float32)
        self._weights = by_tier(block_size, layer.values.dtype)
        self._outputs = by_tier(layer.values.shape[3], layer.values.dtype)
        self._matrices = [*(tier.blocks * heads for tier in tiers), (blocks - step.shape.blocks) * heads]

    def __call__(self, query: Tensor, layer: LayerKVCache, sinks: Tensor | None) -> Tensor:
        """Return the attention output for `query`. Both are `[rows * query heads, dim]`."""
        scale, softcap = self._options.scale, self._options.softcap
        torch.index_select(query.to(self._queries[0].dtype), 0, self._sources, out=self._queries[0])
        keys = layer.keys.flatten(0, 1).mT.split_with_sizes(self._matrices)
        for queries, blocks, out in zip(self._queries[1], keys, self._scores[1]):
            if queries.dtype == torch.float32:
                torch.bmm(queries, blocks.float(), out=out)
            else:  # only a GPU can multiply bf16 matrices into an fp32 result
                torch.bmm(queries, blocks, torch.float32, out=out)

        scores = self._scores[0].index_select(0, self._by_row).view(self._row_shape)
        if softcap:
            scores, scale = torch.tanh(scores * (scale / softcap)), softcap
        scores = torch.add(self._mask, scores, alpha=scale)
        by_row = _apply_sinks(scores.softmax(-1), scores, sinks).to(query.dtype)
        torch.index_select(by_row.view(-1, layer.keys.shape[2]), 0, self._by_block, out=self._weights[0])

        values = layer.values.flatten(0, 1).split_with_sizes(self._matrices)
        for weights, blocks, out in zip(self._weights[1], values, self._outputs[1]):
            torch.bmm(weights, blocks, out=out)
        return F.embedding_bag(self._by_row, self._outputs[0], self._row_starts, mode="sum")


class FlashBackend:
    """Paged attention on FlashAttention's varlen kernel, which treats each KV-cache block as a sequence.

    A request's results for its blocks are merged by their log-sum-exp. With a block table for each request,
    FlashAttention would read a shared block once for each of them, and could not skip the end of a block.

    FlashAttention 2 computes a tile of 128 queries even for a block with a single reader, which takes an H100
    longer than reading the block. Its split-KV kernel has tiles of 64, and runs when there is a block table.
    So with `split_kv`, every sequence gets a table of one page, in a view with a page starting at every slot.
    """

    def __init__(
        self, step: PagedAttention, query_heads: int, layer: LayerKVCache, options: AttentionOptions
    ) -> None:
        (rows, width, num_pairs, segments, _), heads = step.shape, layer.keys.shape[1]
        self._scale, self._queries, self._compiler = options.scale, query_heads // heads, step.compiler
        pairs, entries, firsts = step.backend_metadata.split([rows * width, num_pairs, segments + 1])

        # A block with no visible key has one read anyway, and its result is ignored. For an empty sequence,
        # the split-KV kernel would write the log-sum-exp to a wrong address.
        first_slots, lengths, is_visible = step.first_slots, step.visible.clamp(min=1), step.visible > 0
        if options.window:  # the kernel starts to read each block at the window's edge
            edges = step.distances + (1 - options.window)
            skipped = edges.clamp(min=0).minimum(lengths - 1)
            is_visible &= edges < lengths
            first_slots, lengths = first_slots + skipped, lengths - skipped
        self._pairs = pairs.view(rows, width).where(is_visible, -1)

        # `heads` counts KV heads, and `queries` the query heads that share each of them. FlashAttention gets
        # the queries in the order `[pairs, queries, heads]`.
        head_order = step.arange(query_heads).view(heads, -1).T
        self._sources = torch.add(head_order, (entries // width)[:, None, None], alpha=query_heads).flatten()

        leaders = entries[firsts.clamp(max=num_pairs - 1)]  # a padding segment has no queries
        self._starts = (firsts * self._queries).int(), first_slots.flatten()[leaders].int()
        self._lengths = lengths.flatten()[leaders[:-1]].int()
        self._paging = {"block_table": self._starts[1][:-1, None]} if step.split_kv else {}

    def __call__(self, query: Tensor, layer: LayerKVCache, sinks: Tensor | None) -> Tensor:
        """Return the attention output for `query`. Both are `[rows * query heads, dim]`."""
        _, heads, block_size, dim = layer.keys.shape
        # [slots, kv heads, dim]
        states = [x.transpose(1, 2).flatten(0, 1) for x in (layer.keys, layer.values)]
        if self._paging:  # [pages, FLASH_PAGE, kv heads, dim]
            states = [x.unfold(0, FLASH_PAGE, 1).movedim(-1, 1) for x in states]
        # Call the operator behind `varlen_attn` directly, since torch 2.11's wrapper has no `seqused_k`.
        output, logsumexp, *_ = torch.ops.aten._flash_attention_forward(
            query.index_select(0, self._sources).view(-1, heads, dim),
            *states,
            *self._starts,
            SEGMENT_ROWS * self._queries,
            block_size,
            dropout_p=0.0,
            is_causal=False,
            return_debug_mask=False,
            scale=self._scale,
            seqused_k=self._lengths,
            **self._paging,
        )
        by_pair = output.view(-1, self._queries, heads, dim), logsumexp.unflatten(1, (-1, self._queries))
        return call_compiled(self._compiler, _merge_blocks, self._pairs, *by_pair, sinks)


def _merge_blocks(pairs: Tensor, outputs: Tensor, logsumexp: Tensor, sinks: Tensor | None) -> Tensor:
    """Merge each request's attention outputs for its KV-cache blocks, and return `[rows, query heads, dim]`.

    `pairs` is `[rows, width]`, with indices into FlashAttention's results, or -1 for a block with no visible
    key. `outputs` is `[pairs, queries, kv heads, dim]`, and `logsumexp` is `[kv heads, pairs, queries]`.
    """
    keep_sizes_static(outputs, 1, 2, 3)
    keep_sizes_static(logsumexp, 0, 2)
    indices = pairs.clamp(min=0)
    scores = logsumexp[:, indices].permute(1, 0, 3, 2).flatten(1, 2)  # [rows, query heads, width]
    scores = scores.where(pairs[:, None] >= 0, -torch.inf)
    by_row = outputs[indices].permute(0, 3, 2, 1, 4)  # [rows, kv heads, queries, width, dim]
    merged = (by_row * scores.softmax(-1).view(*by_row.shape[:4], 1)).sum(3).flatten(1, 2)
    return _apply_sinks(merged, scores, sinks).to(outputs.dtype)


def _apply_sinks(values: Tensor, scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Scale `[rows, query heads, n]` attention weights or outputs by the share that the sinks leave them.

    `scores` is fp32 `[rows, query heads, keys]`. `sinks` has one extra score for each head, as in gpt-oss,
    which only adds to the softmax's denominator.
    """
    return values if sinks is None else values * (scores.logsumexp(-1) - sinks).sigmoid()[..., None]
