"""Decode attention over the paged KV cache, and the index tables that tell it what to read.

Attention runs block by block, so a block is read once, in place, for all the requests that share it. Each
running request is one row of the batch. A "pair" is one block together with one request that reads it.

No shape depends on a tensor's values, so a step can be a CUDA graph. Scores stay in fp32, as in training: in
bf16 a score of 1,000 would be off by 2.
"""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from padless.engines.local.block_manager import BlockTable, KVCacheBlock
from padless.engines.local.kv_cache import LayerKVCache, SlotMapping
from padless.kernels.attention import AttentionOptions

IntArray = NDArray[np.int64]

SEGMENT_ROWS = 16  # the most readers of a block in one FlashAttention segment: about a tile of queries


class BlockReads(NamedTuple):
    """Which KV-cache blocks each request reads in a decode step.

    Each field has one entry for each (request, block) pair, ordered by the request's row in the batch.
    """

    rows: IntArray
    slots: IntArray  # the KV-cache slot of the first token that is read
    starts: IntArray  # that token's position in its sequence
    capacity: IntArray  # how many tokens the row reads from there, once it has written them

    @property
    def min_shape(self) -> "DecodeShape":
        """The decode step's unpadded shape: its batch size, and the most KV blocks of any request."""
        widths = np.bincount(self.rows)
        return DecodeShape(len(widths), int(widths.max()))


class BlockTier(NamedTuple):
    """Adjacent KV-cache blocks that a similar number of requests read, handled in one batched matmul."""

    blocks: int
    max_readers: int  # the most rows that can read one of its blocks


class DecodeShape(NamedTuple):
    """The numbers that fix the shape of every tensor in a decode step, and so identify its CUDA graph."""

    rows: int
    width: int  # the most blocks that a row reads
    tiers: tuple[BlockTier, ...] = ()  # for the matmul backend: consecutive, starting at block 0
    segments: int = 0  # for the FlashAttention backend

    @property
    def blocks(self) -> int:
        return sum(tier.blocks for tier in self.tiers)

    @property
    def pairs(self) -> int:
        return sum(tier.blocks * tier.max_readers for tier in self.tiers) or self.rows * self.width

    @property
    def tier_ranges(self) -> list[range]:
        """The KV-cache block indices that each batched matmul covers."""
        return [range(*ends) for ends in pairwise(accumulate((t.blocks for t in self.tiers), initial=0))]

    @property
    def max_readers(self) -> IntArray:
        """`[blocks]`: the most requests that can read each KV-cache block."""
        return np.repeat([tier.max_readers for tier in self.tiers], [tier.blocks for tier in self.tiers])


def sort_blocks_by_ref_count(block_tables: list[BlockTable]) -> list[KVCacheBlock]:
    """Return the distinct blocks of these tables, with the most widely shared first."""
    blocks = {block for table in block_tables for block in table.blocks}
    return sorted(blocks, key=lambda block: (-block.ref_count, block.index))


def build_tiers(readers: IntArray) -> tuple[BlockTier, ...]:
    """Group KV blocks by how many requests read them, one batched matmul per group, with the least padding.

    `readers` has each block's number of readers, in descending order. There are at most three groups:
    typically a system prompt, the prompts that several samples share, and the blocks that only one request
    reads.
    """
    shared = readers[readers > 1]
    cuts = np.arange(len(shared))
    cut = int((cuts * readers[0] + (len(shared) - cuts) * shared).argmin()) if len(shared) else 0
    ends = pairwise((0, cut, len(shared), len(readers)))
    return tuple(BlockTier(stop - start, int(readers[start])) for start, stop in ends if stop > start)


def list_block_reads(block_tables: list[BlockTable], block_size: int, split_blocks: bool) -> BlockReads:
    """List the KV-cache blocks that each request reads in a decode step.

    Requests may share only the first part of a block. With `split_blocks`, the block is then listed as
    separate pieces, so that all readers of a piece read the same tokens, as FlashAttention requires.
    """
    widths = np.array([len(table.blocks) for table in block_tables])
    slots = np.array([block.index for table in block_tables for block in table.blocks]) * block_size
    starts = np.array([block.start for table in block_tables for block in table.blocks])
    ends = np.roll(starts, -1)
    ends[widths.cumsum() - 1] = [table.capacity for table in block_tables]
    rows, capacity = np.repeat(np.arange(len(block_tables)), widths), ends - starts
    if not split_blocks:
        return BlockReads(rows, slots, starts, capacity)
    cuts = np.union1d(slots, slots + capacity)
    first = cuts.searchsorted(slots)
    pair = np.repeat(np.arange(len(slots)), cuts.searchsorted(slots + capacity) - first)  # each piece's pair
    cut = first[pair] + _occurrence_indices(pair)
    return BlockReads(
        rows[pair], cuts[cut], starts[pair] + cuts[cut] - slots[pair], cuts[cut + 1] - cuts[cut]
    )


def build_attention_metadata(reads: BlockReads, shape: DecodeShape, block_size: int) -> IntArray:
    """Return one flat array with all the indices that paged attention needs in a decode step.

    It starts with the `slots`, `starts` and `capacity` of `reads`, each padded to
    `[requests, blocks per request]`. The indices for the matmul or FlashAttention backend follow. A padding
    request repeats the first request, and a padding block has a capacity of 0.
    """
    entries = reads.rows * shape.width + _occurrence_indices(reads.rows)  # each pair's index in a table

    def table(values: IntArray, padding: int = 0) -> IntArray:
        rows = np.full((shape.rows, shape.width), padding)
        rows.flat[entries] = values
        rows[reads.rows[-1] + 1 :] = rows[0]
        return rows.flatten()

    tables = [table(reads.slots), table(reads.starts), table(reads.capacity)]
    occurrences = _occurrence_indices(reads.slots)
    if shape.tiers:
        # The matmuls have one position for each (block, possible reader). These tables give each block's
        # first position, its number of positions, and which of them is this request's. Padding entries point
        # at a spare position after the last.
        max_readers, blocks = shape.max_readers, reads.slots // block_size
        firsts = max_readers.cumsum() - max_readers
        return np.concatenate(
            [*tables, table(firsts[blocks], shape.pairs), table(max_readers[blocks], 1), table(occurrences)]
        )

    # FlashAttention takes the block reads sorted by KV-cache slot. The three tables map each entry of
    # `[rows, width]` to its sorted index, map that back, and give the index at which each varlen sequence
    # starts.
    order = reads.slots.argsort(kind="stable")
    firsts = np.flatnonzero(occurrences[order] % SEGMENT_ROWS == 0)
    return np.concatenate(
        [
            *tables,
            table(order.argsort()),
            np.pad(entries[order], (0, shape.pairs - len(entries)), "edge"),
            np.pad(firsts, (0, shape.segments + 1 - len(firsts)), constant_values=len(entries)),
        ]
    )


def _occurrence_indices(values: IntArray) -> IntArray:
    """Return, for each value, how many equal values come before it."""
    order = values.argsort(kind="stable")
    occurrences = np.empty_like(order)
    occurrences[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return occurrences


class PagedAttention:
    """Paged attention for one decode step. Build it once, and call it for every layer.

    Before calling it, store the layer's new keys and values in the KV cache with `slot_mapping.write`.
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
    """Paged attention in pure PyTorch: batched matmuls over KV-cache blocks, and a softmax for each request.

    Indices, buffers and views are built once for all layers, because call overhead matters on a CPU.
    """

    def __init__(
        self, step: PagedAttention, query_heads: int, layer: LayerKVCache, options: AttentionOptions
    ) -> None:
        (rows, width, tiers, _), (blocks, heads, block_size, dim) = step.shape, layer.keys.shape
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
    """Paged attention on FlashAttention's varlen kernel, which treats each KV-cache block as a sequence.

    A request's results for its blocks are merged by their log-sum-exp. FlashAttention's own `block_table`
    argument would read a shared block once for each request, and cannot skip the rest of a partly used one.
    """

    def __init__(
        self, step: PagedAttention, query_heads: int, layer: LayerKVCache, options: AttentionOptions
    ) -> None:
        (rows, width, _, segments), heads = step.shape, layer.keys.shape[1]
        self._scale, self._queries = options.scale, query_heads // heads
        pairs, entries, firsts = step.backend_metadata.split([rows * width, step.shape.pairs, segments + 1])

        # The indices below convert between the order by request, `[rows, heads, queries, width]`, and
        # FlashAttention's order, `[block reads, queries, heads]`.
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
        # Call the operator behind `varlen_attn` directly, since torch 2.11's wrapper has no `seqused_k`.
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
        # For an empty block the kernel returns a log-sum-exp of +inf, so replace that with -inf.
        shares = _softmax(logsumexp.T.flatten()[self._by_row].where(self._filled, -torch.inf), sinks)
        by_row, shares = self._by_row.flatten(0, 1), shares.to(query.dtype).flatten(0, 1)
        return F.embedding_bag(by_row, output.view(-1, dim), mode="sum", per_sample_weights=shares)


def _softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Return the softmax of fp32 `[rows, query heads, keys]` scores.

    `sinks` has one extra logit for each head, as in gpt-oss, which only adds to the denominator.
    """
    if sinks is None:
        return scores.softmax(-1)
    return scores.softmax(-1) * (scores.logsumexp(-1) - sinks).sigmoid()[..., None]
