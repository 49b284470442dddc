"""Builds the integer tables that tell `paged_attention.py` what a decode step reads from the KV cache.

Attention runs block by block, so a block is read once, in place, for all the rows that share it. A row is one
running request. A "pair" is one block together with one row that reads it.
"""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from padless.engines.local.block_manager import BlockTable, KVCacheBlock

IntArray = NDArray[np.int64]

SEGMENT_ROWS = 16  # the most readers of a block in one FlashAttention segment: about a tile of queries


class BlockReads(NamedTuple):
    """The (row, block) pairs that a decode step reads. Each field is `[pairs]`, ordered by row."""

    rows: IntArray
    slots: IntArray  # the KV-cache slot of the first token that is read
    starts: IntArray  # that token's position in its sequence
    capacity: IntArray  # how many tokens the row reads from there, once it has written them

    @property
    def min_shape(self) -> "DecodeShape":
        """The smallest shape that holds these reads."""
        widths = np.bincount(self.rows)
        return DecodeShape(len(widths), int(widths.max()))


class BlockTier(NamedTuple):
    """A run of adjacent KV-cache blocks that attention handles in one batched matmul."""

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
        """The block indices of each tier."""
        return [range(*ends) for ends in pairwise(accumulate((t.blocks for t in self.tiers), initial=0))]

    @property
    def max_readers(self) -> IntArray:
        """`[blocks]`: the most rows that can read each block."""
        return np.repeat([tier.max_readers for tier in self.tiers], [tier.blocks for tier in self.tiers])


def sort_blocks_by_ref_count(block_tables: list[BlockTable]) -> list[KVCacheBlock]:
    """Return the distinct blocks of these tables, with the most widely shared first."""
    return sorted(
        {block for table in block_tables for block in table.blocks},
        key=lambda block: (-block.ref_count, block.index),
    )


def build_tiers(readers: IntArray) -> tuple[BlockTier, ...]:
    """Group blocks into at most three tiers, given their reader counts in descending order.

    Typical tiers are a system prompt, the groups' prompts, and the rows' unshared blocks. The cut between the
    first two minimises the padded pairs.
    """
    shared = readers[readers > 1]
    cuts = np.arange(len(shared))
    cut = int((cuts * readers[0] + (len(shared) - cuts) * shared).argmin()) if len(shared) else 0
    ends = pairwise((0, cut, len(shared), len(readers)))
    return tuple(BlockTier(stop - start, int(readers[start])) for start, stop in ends if stop > start)


def list_block_reads(block_tables: list[BlockTable], block_size: int, split_blocks: bool) -> BlockReads:
    """List the blocks that each row reads.

    With `split_blocks`, a block is split wherever a row leaves it, so that every row reads each of its pieces
    to the end, as FlashAttention requires.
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
    """Return one flat array with all the index tables of a decode step.

    It starts with the `slots`, `starts` and `capacity` of `reads`, `[rows, width]` each. The tables of the
    matmul or FlashAttention backend follow. A padding row repeats the first row, and entries past a row's
    last block have no capacity.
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
        # Each block's first pair, its number of pairs, and the row's index among those.
        # Padding entries point at a spare pair after the last.
        max_readers, blocks = shape.max_readers, reads.slots // block_size
        firsts = max_readers.cumsum() - max_readers
        return np.concatenate(
            [*tables, table(firsts[blocks], shape.pairs), table(max_readers[blocks], 1), table(occurrences)]
        )

    # With pairs numbered in cache order: each entry's pair, each pair's entry, and each segment's first pair.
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
