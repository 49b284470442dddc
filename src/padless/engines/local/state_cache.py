"""Caches the states of a hybrid model's convolutions and scans, as the KV cache does for its attention.

Unlike keys and values, a recurrent state cannot be rewound to an earlier token. So a request continues from
the last snapshot along its prefix, and recomputes the tokens after that into the blocks that they already
have.
"""

import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from padless.engines.interface import Workload
from padless.engines.local.block_manager import BlockTable, KVCacheBlock
from padless.engines.local.prefill import PrefillChunk
from padless.kernels.prefix_cache import StateKey
from padless.kernels.recurrent.recurrences import RecurrentLayer

MIN_SNAPSHOTS = 2  # for a prefix that groups share, and for one group's prompt


def bytes_per_slot(layers: Iterable[RecurrentLayer], dtype: torch.dtype) -> int:
    """Return the bytes that one sequence's recurrent state needs, over all layers."""
    return sum(math.prod(layer.state_shape) * layer.state_dtype(dtype).itemsize for layer in layers)


def split_state_slots(slots: int, rows: int, workload: Workload) -> tuple[int, int]:
    """Divide `slots` state slots between running rows and snapshots, and return the two counts.

    Slots that the workload cannot use are left out. There is always at least one row and `MIN_SNAPSHOTS`
    snapshots.
    """
    # A later turn may continue from the last reply or the last prompt. Single turns reuse only prefixes.
    if workload.multi_turn:
        useful, share = 2 * workload.max_requests, 1 / 2
    else:
        useful, share = workload.max_requests // 4, 4 / 5
    rows = max(1, min(rows, int(share * slots), slots - MIN_SNAPSHOTS))
    return rows, max(MIN_SNAPSHOTS, min(MIN_SNAPSHOTS + useful, slots - rows))


class StateCache:
    """The recurrent states of all layers. Each slot holds the state of one sequence.

    Slots start uninitialised, so on a CPU an unused one costs nothing.
    """

    def __init__(self, layers: Mapping[StateKey, RecurrentLayer], slots: int, like: Tensor) -> None:
        kinds = {name: (layer.state_shape, layer.state_dtype(like.dtype)) for name, layer in layers.items()}
        # Layers of one shape are one tensor, [layers, slots, ...], so that a state moves in a few calls.
        stacks = {
            (shape, dtype): like.new_empty(count, slots, *shape, dtype=dtype)
            for (shape, dtype), count in Counter(kinds.values()).items()
        }
        unused = {kind: iter(stack.unbind()) for kind, stack in stacks.items()}
        self.layers = {name: next(unused[kind]) for name, kind in kinds.items()}  # [slots, ...] each
        self._stacks = list(stacks.values())
        self.nbytes = sum(stack.nbytes for stack in self._stacks)

    def copy(self, source: int | None, target: int) -> None:
        """Copy one slot's state to another. A `source` of None is the zero state of a sequence's start."""
        for stack in self._stacks:
            stack[:, target] = 0 if source is None else stack[:, source]


SnapshotKey = tuple[KVCacheBlock, int]  # the block of the last token, and the sequence length


class StateManager:
    """Tracks whose recurrent state each slot of a `StateCache` holds.

    Row `n` of a decode step has slot `n`, so the step updates its states in place. The snapshots' slots
    follow the rows'. The caller must carry out the plan in order, first `take_copies` and then the prefill
    chunks, since a planned snapshot may be read or replaced by what is planned next.
    """

    def __init__(self, rows: int, snapshots: int, multi_turn: bool) -> None:
        self.rows: list[BlockTable] = []
        self._copies: list[tuple[int, int]] = []
        self._slots, self._multi_turn = range(rows, rows + snapshots), multi_turn
        self._snapshots = OrderedDict[SnapshotKey, int]()  # the least recently used comes first

    def assign_rows(self, running: list[BlockTable]) -> None:
        """Give new rows the slots of those that have left, and move the last rows into any gaps."""
        staying, old_slots = set(running), {table: slot for slot, table in enumerate(self.rows)}
        unassigned = [table for table in running if old_slots.get(table, len(running)) >= len(running)]
        self.rows = [
            self.rows[slot] if slot < len(self.rows) and self.rows[slot] in staying else unassigned.pop()
            for slot in range(len(running))
        ]
        self._copies += [
            (old_slots[table], slot)
            for slot, table in enumerate(self.rows)
            if old_slots.get(table, slot) != slot
        ]

    def finish(self, table: BlockTable) -> None:
        """Snapshot a finished row's state, from which its episode's next turn may continue."""
        if self._multi_turn:
            self._copies.append(
                (self.rows.index(table), self._snapshot_slot(snapshot_key(table, table.length)))
            )

    def take_copies(self) -> list[tuple[int, int]]:
        """Return the pending (source slot, target slot) copies, and forget them."""
        copies, self._copies = self._copies, []
        return copies

    def plan_prefill(
        self, admitted: Mapping[BlockTable, list[int]], forks: list[SnapshotKey]
    ) -> list[PrefillChunk]:
        """Return the chunks that prefill each new row's tokens, starting from its last usable snapshot.

        `forks` are the positions at which requests diverge. The chunks leave a snapshot at each.
        """
        row_slots = {table: slot for slot, table in enumerate(self.rows)}
        wanted = defaultdict[KVCacheBlock, set[int]](set)
        for block, length in forks:
            wanted[block].add(length)
        chunks: list[PrefillChunk] = []
        for table, ids in admitted.items():
            start, source = 0, None
            if cached := list(_keys_along(table, {block: block.snapshots for block in table.blocks})):
                start, source = cached[-1][1], self._snapshots[cached[-1]]
            for block, length in cached:
                if length == start or length in wanted[block]:
                    self._snapshots.move_to_end((block, length))
            if start < len(ids):
                stops = [key for key in _keys_along(table, wanted) if start < key[1] < len(ids)]
                for block, stop in (*stops, snapshot_key(table, len(ids))):
                    targets = [row_slots[table]]
                    if self._multi_turn or stop in wanted[block]:
                        targets.append(self._snapshot_slot((block, stop)))
                    chunks.append(PrefillChunk(table, start, ids[start:stop], source, tuple(targets)))
                    start, source = stop, row_slots[table]
            elif chunks and source in chunks[-1].targets:  # another member of the previous chunk's group
                last = chunks[-1]
                chunks[-1] = last._replace(targets=(*last.targets, row_slots[table]))
            else:
                chunks.append(PrefillChunk(table, start, [], source, (row_slots[table],)))
        return chunks

    def _snapshot_slot(self, key: SnapshotKey) -> int:
        """Return the slot for a snapshot, evicting the least recently used one if none is free."""
        if key in self._snapshots:
            slot = self._snapshots.pop(key)
        elif len(self._snapshots) < len(self._slots):
            slot = self._slots[len(self._snapshots)]
        else:  # snapshots of evicted blocks are never looked up, so they leave first
            (block, length), slot = self._snapshots.popitem(last=False)
            block.snapshots.remove(length)
        self._snapshots[key] = slot
        key[0].snapshots.add(key[1])
        return slot


def snapshot_key(table: BlockTable, length: int) -> SnapshotKey:
    """Return the key of the recurrent state after the first `length` tokens of a sequence."""
    return next(block for block in reversed(table.blocks) if block.start < length), length


def _keys_along(table: BlockTable, lengths: Mapping[KVCacheBlock, set[int]]) -> Iterator[SnapshotKey]:
    """Yield, in order, the snapshot keys in `lengths` that lie on this sequence."""
    for block, count in table.spans(table.length):
        yield from (
            (block, length) for length in sorted(lengths.get(block, ())) if length <= block.start + count
        )
