"""A limit on how many instances are alive, or calls in flight, that no caller has to block for."""

import threading
from collections import deque
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

Permit = Future[None]


class FutureSemaphore:
    """Given out in the order of asking. A request for more than `size` is met once all are free."""

    def __init__(self, size: int) -> None:
        self._size, self._lock = size, threading.Lock()
        self._waiting: deque[tuple[Permit, int]] = deque()
        self._held: dict[Permit, int] = {}
        self._used, self._is_granting = 0, False

    def take(self, count: int = 1) -> Permit:
        """The future is done once the slots are the caller's."""
        ticket: Permit = Future()
        with self._lock:
            self._waiting.append((ticket, count))
        self._grant()
        return ticket

    def give_back(self, ticket: Permit) -> None:
        with self._lock:
            self._used -= self._held.pop(ticket, 0)
        self._grant()

    def clear(self) -> None:
        """Frees all slots, and cancels the requests that wait."""
        with self._lock:
            waiting, self._waiting, self._held, self._used = self._waiting, deque(), {}, 0
        for ticket, _ in waiting:
            ticket.cancel()

    def _grant(self) -> None:
        """One loop at a time, since a ticket's callback may give its slots back at once."""
        with self._lock:
            if self._is_granting:
                return
            self._is_granting = True
        while ticket := self._next():
            with suppress(InvalidStateError):
                ticket.set_result(None)
            if ticket.cancelled():
                self.give_back(ticket)

    def _next(self) -> Permit | None:
        with self._lock:
            if not self._waiting or (self._used and self._used + self._waiting[0][1] > self._size):
                self._is_granting = False
                return None
            ticket, count = self._waiting.popleft()
            self._held[ticket] = count
            self._used += count
            return ticket
