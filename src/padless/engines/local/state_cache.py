"""The states of a hybrid model's convolutions and scans, in slots. `snapshots.py` knows whose they are."""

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

LEAST_SNAPSHOTS = 2  # a start that groups share, and a group's prompt


def bytes_per_slot(layers: Iterable[RecurrentLayer], dtype: torch.dtype) -> int:
    return sum(math.prod(layer.state_shape) * layer.state_dtype(dtype).itemsize for layer in layers)


def split_state_slots(slots: int, rows: int, load: Workload) -> tuple[int, int]:
    """Divides so many slots. It leaves those that the load has no use for, and always gives the least."""
    # An episode may go on from its last reply or its last prompt. Single turns keep only what is shared.
    useful, share = (2 * load.max_requests, 1 / 2) if load.multi_turn else (load.max_requests // 4, 4 / 5)
    rows = max(1, min(rows, int(share * slots), slots - LEAST_SNAPSHOTS))
    return rows, max(LEAST_SNAPSHOTS, min(LEAST_SNAPSHOTS + useful, slots - rows))


class StateCache:
    """A slot holds anything until it is written, and on a CPU costs nothing till then."""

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
        """None is the state at a sequence's start."""
        for stack in self._stacks:
            stack[:, target] = 0 if source is None else stack[:, source]


# MERGED: Whose recurrent state each slot holds. Plain Python: the tensors are in `states.py`.
# MERGED: A state cannot be cut back to an earlier token, as keys can. So a request goes on from the deepest snapshot on
# MERGED: its path, and computes the tokens after that again, into the pages that they already have.

SnapshotKey = tuple[KVCacheBlock, int]  # after so many tokens, of which the page holds the last


class StateManager:
    """Row `n` of a step has slot `n`, so that a step works on its states where they lie.

    The snapshots come after the rows. What is planned here must be carried out in its order: first the moves,
    then the prefills. So a snapshot that was planned can be read, or replaced, at once.
    """

    def __init__(self, rows: int, snapshots: int, later_turns: bool) -> None:
        self.rows: list[BlockTable] = []
        self._moves: list[tuple[int, int]] = []
        self._slots, self._later_turns = range(rows, rows + snapshots), later_turns
        self._snapshots = OrderedDict[SnapshotKey, int]()  # the least recently used comes first

    def seat(self, running: list[BlockTable]) -> None:
        """New rows take the slots of those that have left. If gaps remain, the last rows move into them."""
        staying, before = set(running), {path: slot for slot, path in enumerate(self.rows)}
        homeless = [path for path in running if before.get(path, len(running)) >= len(running)]
        self.rows = [
            self.rows[slot] if slot < len(self.rows) and self.rows[slot] in staying else homeless.pop()
            for slot in range(len(running))
        ]
        self._moves += [
            (before[path], slot) for slot, path in enumerate(self.rows) if before.get(path, slot) != slot
        ]

    def finish(self, path: BlockTable) -> None:
        """For a row whose state is that of its path's end, where the episode's next turn may go on."""
        if self._later_turns:
            self._moves.append((self.rows.index(path), self._keep(snapshot_key(path, path.length))))

    def take_moves(self) -> list[tuple[int, int]]:
        """States to copy from one slot to another."""
        moves, self._moves = self._moves, []
        return moves

    def plan(self, admitted: Mapping[BlockTable, list[int]], forks: list[SnapshotKey]) -> list[PrefillChunk]:
        """Takes each new row's tokens, and the places where requests part, at which it leaves snapshots."""
        slot_of = {path: slot for slot, path in enumerate(self.rows)}
        wanted = defaultdict[KVCacheBlock, set[int]](set)
        for page, length in forks:
            wanted[page].add(length)
        prefills: list[PrefillChunk] = []
        for path, ids in admitted.items():
            start, source = 0, None
            if kept := list(_on(path, {page: page.snapshots for page in path.pages})):
                start, source = kept[-1][1], self._snapshots[kept[-1]]
            for page, length in kept:
                if length == start or length in wanted[page]:
                    self._snapshots.move_to_end((page, length))
            if start < len(ids):
                stops = [place for place in _on(path, wanted) if start < place[1] < len(ids)]
                for page, stop in (*stops, snapshot_key(path, len(ids))):
                    snapshot = [self._keep((page, stop))] if self._later_turns or stop in wanted[page] else []
                    prefills.append(
                        PrefillChunk(path, start, ids[start:stop], source, (slot_of[path], *snapshot))
                    )
                    start, source = stop, slot_of[path]
            elif prefills and source in (last := prefills[-1]).targets:  # the rest of a group
                prefills[-1] = last._replace(targets=(*last.targets, slot_of[path]))
            else:
                prefills.append(PrefillChunk(path, start, [], source, (slot_of[path],)))
        return prefills

    def _keep(self, place: SnapshotKey) -> int:
        if place in self._snapshots:
            slot = self._snapshots.pop(place)
        elif len(self._snapshots) < len(self._slots):
            slot = self._slots[len(self._snapshots)]
        else:  # those whose page was evicted can no longer be found, and so grow old
            (page, length), slot = self._snapshots.popitem(last=False)
            page.snapshots.remove(length)
        self._snapshots[place] = slot
        place[0].snapshots.add(place[1])
        return slot


def snapshot_key(path: BlockTable, length: int) -> SnapshotKey:
    return next(page for page in reversed(path.pages) if page.start < length), length


def _on(path: BlockTable, lengths: Mapping[KVCacheBlock, set[int]]) -> Iterator[SnapshotKey]:
    """Those that the path passes, from its start on."""
    for page, count in path.spans(path.length):
        yield from (
            (page, length) for length in sorted(lengths.get(page, ())) if length <= page.start + count
        )
