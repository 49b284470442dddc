"""Whose recurrent state each slot holds. Plain Python: the tensors are in `states.py`.

A state cannot be cut back to an earlier token, as keys can. So a request goes on from the deepest snapshot on
its path, and computes the tokens after that again, into the pages that they already have.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping

from padless.rollout.local.pages import Page, Path
from padless.rollout.local.prefill import Prefill

Place = tuple[Page, int]  # after so many tokens, of which the page holds the last


class StateTable:
    """Row `n` of a step has slot `n`, so that a step works on its states where they lie.

    The snapshots come after the rows. What is planned here must be carried out in its order: first the moves,
    then the prefills. So a snapshot that was planned can be read, or replaced, at once.
    """

    def __init__(self, rows: int, snapshots: int, later_turns: bool) -> None:
        self.rows: list[Path] = []
        self._moves: list[tuple[int, int]] = []
        self._slots, self._later_turns = range(rows, rows + snapshots), later_turns
        self._snapshots = OrderedDict[Place, int]()  # the least recently used comes first

    def seat(self, running: list[Path]) -> None:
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

    def finish(self, path: Path) -> None:
        """For a row whose state is that of its path's end, where the episode's next turn may go on."""
        if self._later_turns:
            self._moves.append((self.rows.index(path), self._keep(place_of(path, path.length))))

    def take_moves(self) -> list[tuple[int, int]]:
        """States to copy from one slot to another."""
        moves, self._moves = self._moves, []
        return moves

    def plan(self, admitted: Mapping[Path, list[int]], forks: list[Place]) -> list[Prefill]:
        """Takes each new row's tokens, and the places where requests part, at which it leaves snapshots."""
        slot_of = {path: slot for slot, path in enumerate(self.rows)}
        wanted = defaultdict[Page, set[int]](set)
        for page, length in forks:
            wanted[page].add(length)
        prefills: list[Prefill] = []
        for path, ids in admitted.items():
            start, source = 0, None
            if kept := list(_on(path, {page: page.snapshots for page in path.pages})):
                start, source = kept[-1][1], self._snapshots[kept[-1]]
            for page, length in kept:
                if length == start or length in wanted[page]:
                    self._snapshots.move_to_end((page, length))
            if start < len(ids):
                stops = [place for place in _on(path, wanted) if start < place[1] < len(ids)]
                for page, stop in (*stops, place_of(path, len(ids))):
                    snapshot = [self._keep((page, stop))] if self._later_turns or stop in wanted[page] else []
                    prefills.append(Prefill(path, start, ids[start:stop], source, (slot_of[path], *snapshot)))
                    start, source = stop, slot_of[path]
            elif prefills and source in (last := prefills[-1]).targets:  # the rest of a group
                prefills[-1] = last._replace(targets=(*last.targets, slot_of[path]))
            else:
                prefills.append(Prefill(path, start, [], source, (slot_of[path],)))
        return prefills

    def _keep(self, place: Place) -> int:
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


def place_of(path: Path, length: int) -> Place:
    return next(page for page in reversed(path.pages) if page.start < length), length


def _on(path: Path, lengths: Mapping[Page, set[int]]) -> Iterator[Place]:
    """Those that the path passes, from its start on."""
    for page, count in path.spans(path.length):
        yield from (
            (page, length) for length in sorted(lengths.get(page, ())) if length <= page.start + count
        )
