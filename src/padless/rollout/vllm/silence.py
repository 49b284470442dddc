"""Tells a server that is stuck from one that is busy, however long its replies or its queue."""

import asyncio
import math
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from padless.rollout.vllm.server import Refused, Server, Unavailable

T = TypeVar("T")


class Silence:
    """The time for which requests have been open, and the server has made no token."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._open, self._heard = 0, 0.0
        self._looked, self._tokens = 0.0, 0.0  # at the server's own count, and what that was

    @property
    def is_too_long(self) -> bool:
        return self._server.now() - self._heard > self._server.timeout

    def end(self) -> None:
        self._heard = self._server.now()

    @contextmanager
    def request(self) -> Iterator[None]:
        if not self._open:
            self.end()
        self._open += 1
        try:
            yield
        finally:
            self._open -= 1

    async def bound(self, attempt: Coroutine[Any, Any, T]) -> T:
        """Gives the attempt up after the server's `patience` of silence."""
        task, sent, patience = asyncio.ensure_future(attempt), self._server.now(), self._server.patience
        try:
            while not (await asyncio.wait([task], timeout=patience / 4))[0]:
                await self._look_at_count(patience / 4)
                if not task.done() and (
                    self.is_too_long or self._server.now() - max(sent, self._heard) > patience
                ):
                    raise Unavailable("it has made no tokens")
            return task.result()
        finally:
            task.cancel()  # which closes the connection, and so ends the reply

    async def _look_at_count(self, every: float) -> None:
        """All of this rank's requests may be queued behind other ranks'."""
        if self._server.now() - max(self._heard, self._looked) < every:
            return
        before, self._looked = self._tokens if self._looked > self._heard else math.inf, self._server.now()
        with suppress(Unavailable, Refused, TimeoutError):
            async with asyncio.timeout(every):
                self._tokens = await self._server.tokens_generated()
            if self._tokens > before:
                self.end()
