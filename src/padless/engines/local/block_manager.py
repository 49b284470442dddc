"""Tracks which tokens each KV-cache block holds, and finds cached prefixes. `kv_cache.py` has the tensors.

Blocks form a tree. Unlike in vLLM, a child may start at any token of its parent. So sequences that diverge in
the middle of a block still share it, and sharing never copies anything.
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from padless.layout.trie import MIN_SHARED


@dataclass(eq=False, repr=False)
class KVCacheBlock:
    """The bookkeeping for one block of the KV cache, which holds up to `block_size` consecutive tokens."""

    index: int  # in the KV cache
    start: int = 0  # the position of its first token
    parent: "KVCacheBlock | None" = None
    tokens: list[int] = field(default_factory=list)
    # The blocks that continue this one, by their start position and then by their first token.
    children: dict[int, dict[int, list["KVCacheBlock"]]] = field(default_factory=dict)
    ref_count: int = 0  # running requests that read it
    writer: "BlockTable | None" = None  # the only table that may add tokens
    snapshots: set[int] = field(default_factory=set)  # sequence lengths with a cached recurrent state

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(eq=False)
class BlockTable:
    """The KV-cache blocks of one sequence, in order.

    The sequence may use only the first part of a shared block: the tokens before its next block's `start`.
    """

    blocks: list[KVCacheBlock]
    length: int  # tokens that are cached
    capacity: int  # the length that it can reach without another block

    def spans(self, length: int) -> Iterator[tuple[KVCacheBlock, int]]:
        """Yield the blocks of the first `length` tokens, each with how many of those tokens it holds."""
        ends = [*(block.start for block in self.blocks[1:]), length]
        for block, end in zip(self.blocks, ends):
            if block.start < length:
                yield block, min(end, length) - block.start


class BlockManager:
    """Allocates KV-cache blocks, and keeps unused ones as a prefix cache until their memory is needed."""

    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.num_blocks, self.block_size = num_blocks, block_size
        self.blocks: list[KVCacheBlock] = []  # by index: those that have been used so far
        self._root = KVCacheBlock(-1)
        self._empty: list[KVCacheBlock] = []
        self._evictable = OrderedDict[KVCacheBlock, None]()  # read by no request, least recently used first

    @property
    def num_available(self) -> int:
        """The number of blocks that are empty or can be evicted."""
        return self.num_blocks - len(self.blocks) + len(self._empty) + len(self._evictable)

    def match_prefix(self, ids: list[int]) -> BlockTable:
        """Return a block table for the longest cached prefix of `ids`.

        Call `acquire` on it before allocating any block, or its blocks may be evicted.
        """
        best, length, extensible = self._root, 0, False
        matches = [(self._root, 0)]  # a block, and the position up to which it matches `ids`
        while matches:
            block, end = matches.pop()
            open_ended = end == block.end and not block.writer
            worth_reading = end - block.start >= min(MIN_SHARED, len(block.tokens)) or block.snapshots
            if worth_reading and (end, open_ended) > (length, extensible):
                best, length, extensible = block, end, open_ended
            for start, by_token in block.children.items():
                if start <= min(end, len(ids) - 1):
                    for child in by_token.get(ids[start], ()):
                        matched = _common_prefix_length(child.tokens, ids[start : child.end])
                        matches.append((child, start + matched))
        blocks = []
        while best.parent:
            blocks.append(best)
            best = best.parent
        capacity = blocks[0].start + self.block_size if blocks and extensible else length
        return BlockTable(blocks[::-1], length, capacity)

    def blocks_to_admit(self, table: BlockTable, length: int) -> int:
        """Return how many free or evictable blocks a new request needs to reach `length` tokens.

        That includes the cached blocks in its `table` that no running request uses yet.
        """
        return sum(not block.ref_count for block in table.blocks) + self.blocks_needed(table, length)

    def blocks_needed(self, table: BlockTable, length: int) -> int:
        """Return how many more blocks a table needs to hold `length` tokens."""
        return max(0, -(-(length - table.capacity) // self.block_size))

    def acquire(self, table: BlockTable) -> None:
        """Protect a sequence's KV-cache blocks from eviction, and reserve the free room in its last block."""
        for block in table.blocks:
            block.ref_count += 1
            self._evictable.pop(block, None)
        if table.capacity > table.length:
            table.blocks[-1].writer = table

    def allocate(self, table: BlockTable, length: int) -> None:
        """Add blocks to a table until it can hold `length` tokens."""
        while table.capacity < length:
            parent, index = table.blocks[-1] if table.blocks else self._root, self._take_index()
            self.blocks[index] = KVCacheBlock(index, table.capacity, parent, ref_count=1, writer=table)
            table.blocks.append(self.blocks[index])
            table.capacity += self.block_size

    def append(self, table: BlockTable, tokens: list[int]) -> None:
        """Record tokens in a table's allocated blocks, where later requests can match them as a prefix."""
        first, table.length = table.length, table.length + len(tokens)
        for block in reversed(table.blocks):
            if block.writer is not table or block.start + self.block_size <= first:
                break
            if new := tokens[block.end - first : block.start + self.block_size - first]:
                if not block.tokens:
                    _siblings(block, new[0]).append(block)
                block.tokens += new

    def free(self, table: BlockTable) -> None:
        """Give up a table's blocks. Those with tokens stay cached until they are evicted."""
        for block in reversed(table.blocks):  # so that a block is never evicted before its children
            block.ref_count -= 1
            if block.writer is table:
                block.writer = None
            if not block.tokens:
                self._empty.append(block)
            elif not block.ref_count:
                self._evictable[block] = None

    def move_blocks(self, blocks: list[KVCacheBlock], indices: range) -> list[tuple[int, int]]:
        """Move `blocks` to the KV-cache indices `indices`, by swapping them with the blocks that are there.

        Only the bookkeeping changes. Pass the returned index pairs to `KVCache.swap` to move the tensors.
        """
        members, swaps = set(blocks), []
        others = (block for block in self.blocks[indices.start : indices.stop] if block not in members)
        for block, other in zip([block for block in blocks if block.index not in indices], others):
            block.index, other.index = other.index, block.index
            self.blocks[block.index], self.blocks[other.index] = block, other
            if block.tokens or other.tokens:
                swaps.append((block.index, other.index))
        return swaps

    def _take_index(self) -> int:
        """Return the index of an empty block, evicting the least recently used one if there is none."""
        if self._empty:
            return self._empty.pop().index
        if len(self.blocks) < self.num_blocks:
            self.blocks.append(KVCacheBlock(len(self.blocks)))
            return self.blocks[-1].index
        block, _ = self._evictable.popitem(last=False)
        _siblings(block, block.tokens[0]).remove(block)
        return block.index


def _siblings(block: KVCacheBlock, first_token: int) -> list[KVCacheBlock]:
    """Return the parent's list of child blocks that begin at this block's position with `first_token`."""
    assert block.parent
    return block.parent.children.setdefault(block.start, {}).setdefault(first_token, [])


def _common_prefix_length(cached: list[int], ids: list[int]) -> int:
    if cached == ids:
        return len(ids)
    return next((index for index, (a, b) in enumerate(zip(cached, ids)) if a != b), len(ids))
