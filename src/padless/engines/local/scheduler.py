"""Decides which requests run, and gives them pages as they grow."""

from collections import deque
from itertools import islice

from padless.engines.interface import Request
from padless.engines.local.block_manager import BlockManager, BlockTable
from padless.engines.local.prefill import PrefillChunk
from padless.engines.local.state_cache import SnapshotKey, StateManager, snapshot_key

HEADROOM = 128  # a request starts only if all that run can still grow by so many tokens
LOOKAHEAD = 64  # waiting requests for which a prefill leaves snapshots


class Scheduler:
    """A request's path holds all of its tokens but the last, which is the input of its next step."""

    def __init__(
        self, table: BlockManager, most_rows: int, burst: int, states: StateManager | None = None
    ) -> None:
        self.table, self.states, self._most_rows, self._burst = table, states, most_rows, burst
        self.running: dict[Request, BlockTable] = {}  # the oldest comes first
        self._steps = 0

    @property
    def rows(self) -> dict[Request, BlockTable]:
        """The running requests, in the order of a step's rows."""
        if not self.states:
            return self.running
        request_of = {path: request for request, path in self.running.items()}
        return {request_of[path]: path for path in self.states.rows}

    def schedule(self, waiting: deque[Request]) -> tuple[list[PrefillChunk], int]:
        """What to prefill, in order, and for how many steps every running request then has room."""
        self._grow(waiting)
        admitted = self._admit(waiting)
        self._steps = min(self._burst, *map(_left, self.running))
        if not self.states:
            return [
                PrefillChunk(path, start, ids[start:]) for path, start, ids in admitted if ids[start:]
            ], self._steps
        self.states.seat(list(self.running.values()))
        forks = [snapshot_key(path, start) for path, start, _ in admitted if start]
        forks += self._forks_of(waiting) if admitted else []
        return self.states.plan({path: ids for path, _, ids in admitted}, forks), self._steps

    def record(self, finished: list[Request], stop_ids: frozenset[int] = frozenset()) -> None:
        """Call it after each burst. A finished request's pages stay, until they are needed for another.

        A row's state stands still once it has drawn one of `stop_ids`. After a stop string it has run on.
        """
        reached = {request: self.running[request].length + self._steps for request in finished}
        for request, path in self.running.items():
            fed = path.length - len(request.prompt)  # of its reply. The prompt's last token is number -1
            first = [int(request.prompt[-1])] if fed < 0 else []
            self.table.append(path, first + request.ids[max(fed, 0) : -1])
        for request in finished:
            path = self.running.pop(request)
            if self.states and (path.length == reached[request] or request.ids[-1] in stop_ids):
                self.states.finish(path)
            self.table.release(path)

    def _grow(self, waiting: deque[Request]) -> None:
        """Where pages run out, the youngest request goes back to wait. It keeps the tokens that it drew."""
        for request, path in list(self.running.items()):
            length = _after(request, self._burst)
            while request in self.running and self.table.missing(path, length) > self.table.available:
                youngest, its_path = self.running.popitem()
                self.table.release(its_path)
                waiting.appendleft(youngest)
            if request in self.running:
                self.table.reserve(path, length)

    def _admit(self, waiting: deque[Request]) -> list[tuple[BlockTable, int, list[int]]]:
        """Each new row's path, how much of it was cached, and all of its tokens."""
        table, admitted, ahead = self.table, [], max(HEADROOM, self._burst)
        promised = sum(table.missing(path, _after(request, ahead)) for request, path in self.running.items())
        while waiting and len(self.running) < self._most_rows:
            request = waiting[0]
            ids = _fed(request)
            path = table.longest_start(ids)
            if self.running:
                if promised + table.cost(path, _after(request, ahead)) > table.available:
                    break
            elif table.cost(path, _after(request, request.max_new_tokens)) > table.available:
                path = BlockTable(
                    [], 0, 0
                )  # its cached start lies in half-used pages. In full ones it always fits
            self.running[waiting.popleft()] = path
            table.hold(path)
            table.reserve(path, _after(request, self._burst))
            promised += table.missing(path, _after(request, ahead))
            admitted.append((path, path.length, ids))
            table.append(path, ids[path.length :])
        return admitted

    def _forks_of(self, waiting: deque[Request]) -> list[SnapshotKey]:
        """Where the next requests will leave what is cached."""
        distinct = {request.prompt.tobytes(): request for request in islice(waiting, LOOKAHEAD)}
        paths = [self.table.longest_start(_fed(request)) for request in distinct.values()]
        return [snapshot_key(path, path.length) for path in paths if path.length]


def _fed(request: Request) -> list[int]:
    return (request.prompt.tolist() + request.ids)[:-1]


def _left(request: Request) -> int:
    return request.max_new_tokens - len(request.ids)


def _after(request: Request, steps: int) -> int:
    """The length of its path after so many more steps."""
    return len(request.prompt) + len(request.ids) - 1 + min(steps, _left(request))
