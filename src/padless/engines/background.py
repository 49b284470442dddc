"""An event loop on a thread of its own, which plays episodes and talks to servers while training runs."""

import asyncio
import concurrent.futures
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import FIRST_COMPLETED, Future
from typing import Any, TypeVar

import torch

from padless.errors import UserError
from padless.parallel.ranks import Ranks

T = TypeVar("T")
POLL_SECONDS = 0.1  # between two looks at the other ranks


class BackgroundLoop:
    """No collective runs on its thread: ranks must make those in one order."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._loop = ranks, asyncio.new_event_loop()
        self._failure: Future[Any] = Future()  # of work that nobody waits for
        self._waited: tuple[float, float | None] = 0.0, None  # in earlier waits, and when this one began
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def call(self, function: Callable[[], Any]) -> None:
        self._loop.call_soon_threadsafe(function)

    def keep_running(self, work: Coroutine[Any, Any, Any]) -> None:
        """If it fails, the next `wait` raises its error."""

        async def watched() -> None:
            try:
                await work
            except Exception as error:
                if not self._failure.done():
                    self._failure.set_exception(error)

        self.start(watched())

    def wait(self, future: Future[T], meanwhile: Callable[[], None]) -> T:
        """Collective: for every rank's future. An error on one is raised on all, so that they can save."""
        self._waited = self.seconds_waited(), time.monotonic()
        try:
            return self._wait(future, meanwhile)
        finally:
            self._waited = self.seconds_waited(), None

    def seconds_waited(self) -> float:
        """A clock that runs only while the main thread is in `wait`."""
        earlier, since = self._waited
        return earlier if since is None else earlier + time.monotonic() - since

    def _wait(self, future: Future[T], meanwhile: Callable[[], None]) -> T:
        ranks, watched = self._ranks, (self._failure, future)
        while True:
            concurrent.futures.wait(watched, POLL_SECONDS, FIRST_COMPLETED)
            ranks.stop_if_asked()
            done = future.done()
            error = next(filter(None, (each.exception() for each in watched if each.done())), None)
            if error and not isinstance(error, UserError):
                raise error
            failed, unfinished = ranks.sum(torch.tensor([int(bool(error)), int(not done)])).tolist()
            if failed:
                errors = ranks.gather(error)
                error = error if error and not any(errors[: ranks.rank]) else next(filter(None, errors))
                ranks.failures.append((error, True))
                raise error
            if not unfinished:
                return future.result()
            meanwhile()

    def close(self, last: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Cancels all that runs, and then does `last`."""

        async def end() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            await last()

        try:
            self.start(end()).result()
        finally:
            self.call(self._loop.stop)
            self._thread.join()
            self._loop.close()


async def gather_or_cancel(*works: Coroutine[Any, Any, T]) -> list[T]:
    """The first error cancels the rest, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(work) for work in works]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__
    return [task.result() for task in tasks]
