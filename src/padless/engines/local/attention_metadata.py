"""What the steps of a burst read of the cache, as tables of whole numbers for `attention.py`.

Attention goes page by page, so that a page is read once, where it lies, for all the rows that share it.
Call a page and one row that reads it a pair.
"""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from padless.engines.local.block_manager import BlockTable, KVCacheBlock

IntArray = NDArray[np.int64]

SEGMENT_ROWS = 16  # of one page in one of FlashAttention's segments: about a tile of queries


class BlockReads(NamedTuple):
    """`[pairs]` each, row after row."""

    rows: IntArray
    slots: IntArray  # where in the cache the first token is: page index * page size + offset
    starts: IntArray  # that token's position
    room: IntArray  # how many tokens the row reads from there, once it has written them

    @property
    def least(self) -> "DecodeShape":
        widths = np.bincount(self.rows)
        return DecodeShape(len(widths), int(widths.max()))


class BlockTier(NamedTuple):
    """Adjacent pages that are one batched matrix product."""

    pages: int
    readers: int  # the most that a page of it can have


class DecodeShape(NamedTuple):
    """All that fixes the shapes of a step's tensors."""

    rows: int
    width: int  # pages of a row
    tiers: tuple[
        BlockTier, ...
    ] = ()  # for matrix products. They lie one after another, from the cache's start
    segments: int = 0  # for FlashAttention

    @property
    def pages(self) -> int:
        return sum(tier.pages for tier in self.tiers)

    @property
    def pairs(self) -> int:
        return sum(tier.pages * tier.readers for tier in self.tiers) or self.rows * self.width

    @property
    def ranges(self) -> list[range]:
        return [range(*ends) for ends in pairwise(accumulate((t.pages for t in self.tiers), initial=0))]

    @property
    def capacities(self) -> IntArray:  # [pages]
        return np.repeat([tier.readers for tier in self.tiers], [tier.pages for tier in self.tiers])


def sort_blocks_by_ref_count(paths: list[BlockTable]) -> list[KVCacheBlock]:
    return sorted({page for path in paths for page in path.pages}, key=lambda p: (-p.readers, p.index))


def build_tiers(readers: IntArray) -> tuple[BlockTier, ...]:
    """Of falling counts. At most three: say a system prompt, the groups' prompts, and the rows' own pages."""
    shared = readers[readers > 1]
    cuts = np.arange(len(shared))
    cut = int((cuts * readers[0] + (len(shared) - cuts) * shared).argmin()) if len(shared) else 0
    ends = pairwise((0, cut, len(shared), len(readers)))
    return tuple(BlockTier(stop - start, int(readers[start])) for start, stop in ends if stop > start)


def list_block_reads(paths: list[BlockTable], page_size: int, in_pieces: bool) -> BlockReads:
    """With `in_pieces`, pages are cut wherever a row leaves them, so that a piece's rows read all of it."""
    widths = np.array([len(path.pages) for path in paths])
    slots = np.array([page.index for path in paths for page in path.pages]) * page_size
    starts = np.array([page.start for path in paths for page in path.pages])
    ends = np.roll(starts, -1)
    ends[widths.cumsum() - 1] = [path.room for path in paths]
    rows, room = np.repeat(np.arange(len(paths)), widths), ends - starts
    if not in_pieces:
        return BlockReads(rows, slots, starts, room)
    cuts = np.union1d(slots, slots + room)
    first = cuts.searchsorted(slots)
    pair = np.repeat(np.arange(len(slots)), cuts.searchsorted(slots + room) - first)  # of each piece
    cut = first[pair] + _ranks(pair)
    return BlockReads(
        rows[pair], cuts[cut], starts[pair] + cuts[cut] - slots[pair], cuts[cut + 1] - cuts[cut]
    )


def build_attention_metadata(reads: BlockReads, shape: DecodeShape, page_size: int) -> IntArray:
    """Flat. It starts with the slots, the starts and the room, `[rows, width]` each.

    A row that only pads the shape repeats the first. Past a row's last page there is no room.
    """
    entries = reads.rows * shape.width + _ranks(reads.rows)  # where in a table each pair is

    def table(values: IntArray, padding: int = 0) -> IntArray:
        rows = np.full((shape.rows, shape.width), padding)
        rows.flat[entries] = values
        rows[reads.rows[-1] + 1 :] = rows[0]
        return rows.flatten()

    tables, ranks = [table(reads.slots), table(reads.starts), table(reads.room)], _ranks(reads.slots)
    if shape.tiers:
        # A page's first pair, its number of pairs, and this row's place among them. The last pair is spare.
        capacities, pages = shape.capacities, reads.slots // page_size
        firsts = capacities.cumsum() - capacities
        return np.concatenate(
            [*tables, table(firsts[pages], shape.pairs), table(capacities[pages], 1), table(ranks)]
        )

    # Pairs are put in the order of the cache: each one's number, each number's entry, and a segment's first.
    order = reads.slots.argsort(kind="stable")
    firsts = np.flatnonzero(ranks[order] % SEGMENT_ROWS == 0)
    return np.concatenate(
        [
            *tables,
            table(order.argsort()),
            np.pad(entries[order], (0, shape.pairs - len(entries)), "edge"),
            np.pad(firsts, (0, shape.segments + 1 - len(firsts)), constant_values=len(entries)),
        ]
    )


def _ranks(values: IntArray) -> IntArray:
    """For each, how many equal values come before it."""
    order = values.argsort(kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return ranks
