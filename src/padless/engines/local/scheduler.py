"""Continuous batching: decides which requests run, and allocates KV-cache blocks as they grow."""

from collections import deque
from itertools import islice

from padless.engines.interface import Request
from padless.engines.local.block_manager import BlockManager, BlockTable
from padless.engines.local.prefill import PrefillChunk
from padless.engines.local.recurrent_state import SnapshotKey, StateManager, snapshot_key
from padless.images.identity import is_inside_image

HEADROOM = 128  # a request starts only if every running request can still grow by this many tokens
LOOKAHEAD = 64  # waiting requests for which a prefill leaves recurrent-state snapshots


class Scheduler:
    """Admits waiting requests into the running batch, and preempts the newest when KV-cache blocks run out.

    Each call of `schedule` plans up to `burst` decode steps. A request's block table holds all of its tokens
    but the last, which is the input of its next step. With `whole_images`, a prefill never cuts an
    image, as a model needs whose image tokens attend to each other in both directions.
    """

    def __init__(
        self,
        block_manager: BlockManager,
        max_rows: int,
        burst: int,
        state_manager: StateManager | None = None,
        whole_images: bool = False,
    ) -> None:
        self.block_manager, self.state_manager = block_manager, state_manager
        self._max_rows, self._burst, self._whole_images = max_rows, burst, whole_images
        self.running: dict[Request, BlockTable] = {}  # oldest first
        self._steps = 0  # in the current burst

    @property
    def rows(self) -> dict[Request, BlockTable]:
        """The running requests, in the order that they have in the decode step's batch."""
        if not self.state_manager:
            return self.running
        requests = {table: request for request, table in self.running.items()}
        return {requests[table]: table for table in self.state_manager.rows}

    def schedule(self, waiting: deque[Request]) -> tuple[list[PrefillChunk], int]:
        """Admit and preempt requests. Return the chunks to prefill, and how many decode steps to run next."""
        self._allocate_or_preempt(waiting)
        admitted = self._admit(waiting)
        self._steps = min(self._burst, *map(_tokens_left, self.running))
        if not self.state_manager:
            chunks = [
                PrefillChunk(table, start, ids[start:]) for table, start, ids in admitted if ids[start:]
            ]
            return chunks, self._steps
        self.state_manager.assign_rows(list(self.running.values()))
        forks = [snapshot_key(table, start) for table, start, _ in admitted if start]
        if admitted:
            forks += self._upcoming_forks(waiting)
        return self.state_manager.plan_prefill({table: ids for table, _, ids in admitted}, forks), self._steps

    def update(self, finished: list[Request], stop_ids: frozenset[int] = frozenset()) -> None:
        """Record the tokens decoded since `schedule`, and release the finished requests' blocks to the cache.

        In a model with recurrent layers, a finished request's recurrent state is saved for the next chat
        turn, unless it has advanced past the end of the reply. It never has after one of `stop_ids`, which
        freezes the state. After a stop string it has, if any further token was decoded.
        """
        burst_end = {request: self.running[request].length + self._steps for request in finished}
        for request, table in self.running.items():
            num_cached = table.length - len(request.prompt)  # of the completion; -1 before the first step
            first = [int(request.prompt[-1])] if num_cached < 0 else []
            self.block_manager.append(table, first + request.ids[max(num_cached, 0) : -1])
        for request in finished:
            table = self.running.pop(request)
            if self.state_manager and (table.length == burst_end[request] or request.ids[-1] in stop_ids):
                self.state_manager.finish(table)
            self.block_manager.free(table)

    def _allocate_or_preempt(self, waiting: deque[Request]) -> None:
        """Allocate the blocks for the next decode steps, and preempt the newest requests if too few are free.

        A preempted request goes back to `waiting`, and keeps its sampled tokens.
        """
        manager = self.block_manager
        for request, table in list(self.running.items()):
            length = _length_after(request, self._burst)
            while request in self.running and manager.blocks_needed(table, length) > manager.num_available:
                newest, newest_table = self.running.popitem()
                manager.free(newest_table)
                waiting.appendleft(newest)
            if request in self.running:
                manager.allocate(table, length)

    def _admit(self, waiting: deque[Request]) -> list[tuple[BlockTable, int, list[int]]]:
        """Start the requests that fit. Return each one's block table, cached prefix length and tokens."""
        manager, admitted, headroom = self.block_manager, [], max(HEADROOM, self._burst)
        promised = sum(
            manager.blocks_needed(table, _length_after(request, headroom))
            for request, table in self.running.items()
        )
        while waiting and len(self.running) < self._max_rows:
            request = waiting[0]
            ids = _prefill_ids(request)
            table = self._match_prefix(ids)
            if self.running:
                needed = manager.blocks_to_admit(table, _length_after(request, headroom))
                if promised + needed > manager.num_available:
                    break
            else:
                needed = manager.blocks_to_admit(table, _length_after(request, request.max_new_tokens))
                if needed > manager.num_available:
                    # The cached prefix is spread over too many partly filled blocks, so do not reuse it.
                    # Packed into full blocks, a single request always fits.
                    table = BlockTable([], 0, 0)
            self.running[waiting.popleft()] = table
            manager.acquire(table)
            manager.allocate(table, _length_after(request, self._burst))
            promised += manager.blocks_needed(table, _length_after(request, headroom))
            start = table.length
            manager.append(table, ids[start:])
            if self._whole_images and start < len(ids) and request.last_token < 0:
                ids.append(request.last_token)  # its image's other tokens see it. It is decoded again
            admitted.append((table, start, ids))
        return admitted

    def _match_prefix(self, ids: list[int]) -> BlockTable:
        """Return a block table for the longest cached prefix of `ids` after which a prefill can start."""
        table = self.block_manager.match_prefix(ids)
        while self._whole_images and is_inside_image(ids, length := table.length):
            while is_inside_image(ids, length):
                length -= 1
            table = self.block_manager.match_prefix(ids[:length])
        return table

    def _upcoming_forks(self, waiting: deque[Request]) -> list[SnapshotKey]:
        """Return the positions at which the next waiting requests diverge from the cached sequences."""
        distinct = {request.prompt.tobytes(): request for request in islice(waiting, LOOKAHEAD)}
        tables = [self._match_prefix(_prefill_ids(request)) for request in distinct.values()]
        return [snapshot_key(table, table.length) for table in tables if table.length]


def _prefill_ids(request: Request) -> list[int]:
    return (request.prompt.tolist() + request.ids)[:-1]


def _tokens_left(request: Request) -> int:
    return request.max_new_tokens - len(request.ids)


def _length_after(request: Request, steps: int) -> int:
    """Return the length of a request's block table after `steps` more decode steps."""
    return len(request.prompt) + len(request.ids) - 1 + min(steps, _tokens_left(request))
