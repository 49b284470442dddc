"""Decides which requests run, and gives them pages as they grow."""

from collections import deque
from typing import NamedTuple

from padless.rollout.engine import Request
from padless.rollout.local.pages import PageTable, Path

HEADROOM = 128  # a request starts only if all that run can still grow by so many tokens


class Prefill(NamedTuple):
    """The tokens of a path that are not cached yet."""

    path: Path
    start: int
    tokens: list[int]


class Scheduler:
    """A request's path holds all of its tokens but the last, which is the input of its next step."""

    def __init__(self, table: PageTable, most_rows: int, burst: int) -> None:
        self.table, self._most_rows, self._burst = table, most_rows, burst
        self.running: dict[Request, Path] = {}  # the oldest comes first

    def schedule(self, waiting: deque[Request]) -> tuple[list[Prefill], int]:
        """What to prefill, in order, and for how many steps every running request then has room."""
        self._grow(waiting)
        prefills = self._admit(waiting)
        return prefills, min(self._burst, *map(_left, self.running))

    def record(self, finished: list[Request]) -> None:
        """Call it after each burst. A finished request's pages stay, until they are needed for another."""
        for request, path in self.running.items():
            fed = path.length - len(request.prompt)  # of its reply. The prompt's last token is number -1
            first = [int(request.prompt[-1])] if fed < 0 else []
            self.table.append(path, first + request.ids[max(fed, 0) : -1])
        for request in finished:
            self.table.release(self.running.pop(request))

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

    def _admit(self, waiting: deque[Request]) -> list[Prefill]:
        table, prefills, ahead = self.table, [], max(HEADROOM, self._burst)
        promised = sum(table.missing(path, _after(request, ahead)) for request, path in self.running.items())
        while waiting and len(self.running) < self._most_rows:
            request = waiting[0]
            ids = (request.prompt.tolist() + request.ids)[:-1]
            path = table.longest_start(ids)
            if self.running:
                if promised + table.cost(path, _after(request, ahead)) > table.available:
                    break
            elif table.cost(path, _after(request, request.max_new_tokens)) > table.available:
                path = Path([], 0, 0)  # its cached start lies in half-used pages. In full ones it always fits
            self.running[waiting.popleft()] = path
            table.hold(path)
            table.reserve(path, _after(request, self._burst))
            promised += table.missing(path, _after(request, ahead))
            if new := ids[path.length :]:
                prefills.append(Prefill(path, path.length, new))
                table.append(path, new)
        return prefills


def _left(request: Request) -> int:
    return request.max_new_tokens - len(request.ids)


def _after(request: Request, steps: int) -> int:
    """The length of its path after so many more steps."""
    return len(request.prompt) + len(request.ids) - 1 + min(steps, _left(request))
