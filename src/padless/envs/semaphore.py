"""A counting semaphore that hands out futures, so that no caller blocks while it waits."""

import threading
from collections import deque
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

Permit = Future[None]  # done once the requested slots belong to the caller


class FutureSemaphore:
    """Grants up to `size` slots, first come first served.

    A request for more than `size` slots is granted once all slots are free.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._lock = threading.Lock()
        self._waiting: deque[tuple[Permit, int]] = deque()
        self._granted: dict[Permit, int] = {}
        self._used = 0
        self._is_granting = False

    def acquire(self, count: int = 1) -> Permit:
        """Return a future that is done once `count` slots are granted. Pass it to `release` to free them."""
        permit: Permit = Future()
        with self._lock:
            self._waiting.append((permit, count))
        self._grant()
        return permit

    def release(self, permit: Permit) -> None:
        with self._lock:
            self._used -= self._granted.pop(permit, 0)
        self._grant()

    def clear(self) -> None:
        """Free all slots, and cancel the requests that are waiting."""
        with self._lock:
            waiting, self._waiting = self._waiting, deque()
            self._granted, self._used = {}, 0
        for permit, _ in waiting:
            permit.cancel()

    def _grant(self) -> None:
        """Grant the waiting requests, in order, while enough slots are free.

        A granted future's callback may call `release`, which re-enters this method. Only the outermost call
        loops, or a long queue would overflow the stack.
        """
        with self._lock:
            if self._is_granting:
                return
            self._is_granting = True
        while permit := self._pop_grantable():
            with suppress(InvalidStateError):
                permit.set_result(None)
            if permit.cancelled():
                self.release(permit)

    def _pop_grantable(self) -> Permit | None:
        with self._lock:
            if not self._waiting or (self._used and self._used + self._waiting[0][1] > self._size):
                self._is_granting = False
                return None
            permit, count = self._waiting.popleft()
            self._granted[permit] = count
            self._used += count
            return permit
