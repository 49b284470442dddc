"""The index tables that tell paged attention which parts of the KV cache to read in a decode step.

They are built on the host, once for a burst of several steps. Each running request is one row of the batch. A
"pair" is one block together with one request that reads it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from padless.engines.local.block_manager import BlockTable, KVCacheBlock
from padless.kernels.attention import AttentionLayer
from padless.kernels.varlen_attention import MAX_HEAD_DIM

IntArray = NDArray[np.int64]

SEGMENT_ROWS = 16  # the most readers of a block in one FlashAttention segment: about a tile of queries


class LayerGroup(NamedTuple):
    """What attention layers must have in common to share their index tables in a decode step."""

    flash: bool  # whether they run on FlashAttention, or else on batched matmuls
    window: int | None = None  # a sliding window whose earlier keys are not read. Matmuls only mask them

    @classmethod
    def for_layer(cls, layer: AttentionLayer, flash: bool, max_length: int) -> "LayerGroup":
        """Return a layer's group. With `flash`, it runs on FlashAttention if that kernel supports it."""
        if not flash or why_not_flash(layer):
            return cls(False)
        window = layer.options.window
        return cls(True, window if window and window < max_length else None)


def why_not_flash(layer: AttentionLayer) -> str | None:
    """Return why FlashAttention cannot decode an attention layer, or None if it can."""
    if reason := layer.why_no_flash_kernel():
        return reason
    if layer.key_dim > MAX_HEAD_DIM:
        return f"it does not support a head dimension above {MAX_HEAD_DIM}"
    return None


class BlockTier(NamedTuple):
    """Adjacent KV-cache blocks that a similar number of requests read, handled in one batched matmul."""

    blocks: int
    max_readers: int  # the most rows that can read one of its blocks


class AttentionShape(NamedTuple):
    """The numbers that fix the shape of every tensor in paged attention, and so identify its CUDA graph."""

    rows: int
    width: int  # the most blocks that a row reads
    pairs: int  # the most (request, block) pairs
    segments: int = 0  # for FlashAttention: the most sequences in its varlen batch
    tiers: tuple[BlockTier, ...] = ()  # for batched matmuls: consecutive, starting at block 0

    @classmethod
    def for_matmuls(cls, rows: int, width: int, tiers: Sequence[BlockTier]) -> "AttentionShape":
        return cls(rows, width, sum(tier.blocks * tier.max_readers for tier in tiers), tiers=tuple(tiers))

    @property
    def blocks(self) -> int:
        return sum(tier.blocks for tier in self.tiers)

    @property
    def tier_ranges(self) -> list[range]:
        """The KV-cache block indices that each batched matmul covers."""
        return [range(*ends) for ends in pairwise(accumulate((t.blocks for t in self.tiers), initial=0))]

    @property
    def max_readers(self) -> IntArray:
        """`[blocks]`: the most requests that can read each KV-cache block."""
        return np.repeat([tier.max_readers for tier in self.tiers], [tier.blocks for tier in self.tiers])


@dataclass
class BlockReads:
    """Which KV-cache blocks each request reads in a decode step.

    Each field has one entry for each (request, block) pair, ordered by the request's row in the batch.
    """

    rows: IntArray
    slots: IntArray  # the KV-cache slot of the first token that is read
    starts: IntArray  # that token's position in its sequence
    capacity: IntArray  # how many tokens the row reads from there, once it has written them
    read_ids: IntArray  # equal for pairs that can be served by one read of the KV cache

    def within_window(self, window: int, positions: IntArray, steps: int) -> "BlockReads":
        """Return the reads that a sliding window needs in `steps` decode steps from `[rows]` positions."""
        first_visible = positions[self.rows] + 1 - window
        # Where the window's edge lies in a shared block, only requests at one position see the same keys.
        has_edge = self.starts < first_visible + steps - 1
        read_ids = self.slots << 32 | np.where(has_edge, positions[self.rows] + 1, 0)
        needed = self.starts + self.capacity > first_visible
        return BlockReads(*(x[needed] for x in (self.rows, self.slots, self.starts, self.capacity, read_ids)))

    @cached_property
    def reader_indices(self) -> IntArray:
        """For each pair, how many earlier rows are served by the same read of the KV cache."""
        return _occurrence_indices(self.read_ids)

    @property
    def flash_shape(self) -> AttentionShape:
        """The smallest shape with which FlashAttention can make these reads."""
        widths, segments = np.bincount(self.rows), np.count_nonzero(self.reader_indices % SEGMENT_ROWS == 0)
        return AttentionShape(len(widths), int(widths.max()), len(self.rows), int(segments))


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
        return BlockReads(rows, slots, starts, capacity, read_ids=slots)
    cuts = np.union1d(slots, slots + capacity)
    first = cuts.searchsorted(slots)
    pair = np.repeat(np.arange(len(slots)), cuts.searchsorted(slots + capacity) - first)  # each piece's pair
    cut = first[pair] + _occurrence_indices(pair)
    starts = starts[pair] + cuts[cut] - slots[pair]
    return BlockReads(rows[pair], cuts[cut], starts, cuts[cut + 1] - cuts[cut], read_ids=cuts[cut])


def build_attention_metadata(reads: BlockReads, shape: AttentionShape, block_size: int) -> IntArray:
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
    if shape.tiers:
        # The matmuls have one position for each (block, possible reader). These tables give each block's
        # first position, its number of positions, and which of them is this request's. Padding entries point
        # at a spare position after the last.
        max_readers, blocks = shape.max_readers, reads.slots // block_size
        firsts = max_readers.cumsum() - max_readers
        tables += [table(firsts[blocks], shape.pairs), table(max_readers[blocks], 1)]
        return np.concatenate([*tables, table(reads.reader_indices)])

    # FlashAttention takes the block reads sorted by KV-cache slot. The three tables map each entry of
    # `[rows, width]` to its sorted index, map that back, and give the index at which each varlen sequence
    # starts.
    order = reads.read_ids.argsort(kind="stable")
    firsts = np.flatnonzero(reads.reader_indices[order] % SEGMENT_ROWS == 0)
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
