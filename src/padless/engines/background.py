"""An asyncio event loop on its own thread, which runs episodes and talks to servers during training."""

import asyncio
import concurrent.futures
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import FIRST_COMPLETED, Future
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import torch

from padless.errors import UserError
from padless.parallel.ranks import Ranks

T = TypeVar("T")
POLL_SECONDS = 0.1  # between checks on the other ranks


class BackgroundLoop:
    """Runs coroutines on a background thread, and lets all ranks wait for them together.

    No collective may run on that thread, because ranks must issue their collectives in the same order.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._loop = ranks, asyncio.new_event_loop()
        self._failure: Future[Any] = Future()  # the first error of a `start_service` coroutine
        self._waited: tuple[float, float | None] = 0.0, None  # earlier waits' seconds; this one's start
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def start(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def call_soon(self, function: Callable[[], Any]) -> None:
        self._loop.call_soon_threadsafe(function)

    def start_service(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        """Start a coroutine that runs until `close`. If it fails, the next `wait` raises its error."""

        async def watched() -> None:
            try:
                await coroutine
            except Exception as error:
                if not self._failure.done():
                    self._failure.set_exception(error)

        self.start(watched())

    def wait(self, future: Future[T], on_poll: Callable[[], None]) -> T:
        """Wait until every rank's future is done, and return this rank's result. All ranks must call it.

        `on_poll` runs on all ranks between checks. A `UserError` on one rank is raised on all, so that they
        can save a checkpoint.
        """
        self._waited = self.seconds_waited(), time.monotonic()
        try:
            return self._wait(future, on_poll)
        finally:
            self._waited = self.seconds_waited(), None

    def seconds_waited(self) -> float:
        """Return the total time that the main thread has spent in `wait`, including the current call."""
        earlier, since = self._waited
        return earlier if since is None else earlier + time.monotonic() - since

    def _wait(self, future: Future[T], on_poll: Callable[[], None]) -> T:
        ranks, watched = self._ranks, (self._failure, future)
        while True:
            concurrent.futures.wait(watched, POLL_SECONDS, FIRST_COMPLETED)
            ranks.stop_if_asked()
            done = future.done()
            error = next(filter(None, (f.exception() for f in watched if f.done())), None)
            if error and not isinstance(error, UserError):
                raise error
            failed, unfinished = ranks.sum(torch.tensor([int(bool(error)), int(not done)])).tolist()
            if failed:
                errors = ranks.gather(error)
                # Every rank raises the error of the first rank that failed. That rank re-raises its own
                # exception object, which has the traceback.
                if not error or any(errors[: ranks.rank]):
                    error = next(filter(None, errors))
                ranks.failures.append((error, True))
                raise error
            if not unfinished:
                return future.result()
            on_poll()

    def close(self, cleanup: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Cancel all running coroutines, run `cleanup`, and stop the thread."""

        async def shut_down() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            await cleanup()

        try:
            self.start(shut_down()).result()
        finally:
            self.call_soon(self._loop.stop)
            self._thread.join()
            self._loop.close()


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """Open an `asyncio.TaskGroup` that raises its first error itself, and not an `ExceptionGroup`."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__


async def gather_or_cancel(*coroutines: Coroutine[Any, Any, T]) -> list[T]:
    """Run coroutines concurrently. The first error cancels the rest, and is raised unwrapped."""
    async with task_group() as group:
        tasks = [group.create_task(coroutine) for coroutine in coroutines]
    return [task.result() for task in tasks]
