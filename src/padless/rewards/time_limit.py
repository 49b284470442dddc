"""Interrupting users' code on the main thread, where libraries such as math-verify must run."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from padless.rewards.base import Abandoned, Stop

POLL_SECONDS = 0.1


class Overdue(BaseException):
    """The time is up. Not an `Exception`, so that a reward's own `except` lets it pass."""


@contextmanager
def time_limit(seconds: float | None, stop: Stop) -> Iterator[None]:
    """Raise `Overdue` inside the block after `seconds`, and `Abandoned` once `stop()` is true."""
    deadline = time.monotonic() + (seconds or math.inf)
    done = threading.Event()

    def interrupt(*_: object) -> None:
        if done.is_set():
            return
        if stop():
            raise Abandoned
        if time.monotonic() >= deadline:
            raise Overdue

    def watch() -> None:
        while not done.wait(POLL_SECONDS):
            if stop() or time.monotonic() >= deadline:
                signal.pthread_kill(main_thread, signal.SIGALRM)

    interrupt()
    main_thread = threading.get_ident()
    # Each covers for the other: the code may take over the timer, or hold the GIL in a regular expression.
    watcher = threading.Thread(target=watch, daemon=True)
    previous = signal.signal(signal.SIGALRM, interrupt)
    watcher.start()
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds or 0)
        yield
        interrupt()  # a bare `except` may have swallowed the first one
    finally:
        done.set()
        signal.setitimer(signal.ITIMER_REAL, 0)
        watcher.join()
        signal.signal(signal.SIGALRM, previous)
