"""A server serves one run at a time. Its label says which."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from padless.errors import UserError
from padless.rollout.vllm.label import Label
from padless.rollout.vllm.server import Refused, Server, Unavailable

POLL_SECONDS = 0.25  # between two looks at a server's label
SECONDS_TO_ANSWER = 8 * POLL_SECONDS  # for a run that may still be using the server


class Lease:
    def __init__(self, server: Server, label: Label) -> None:
        self._server, self.label = server, label  # as it was last written
        self.has_begun, self._writing = False, asyncio.Lock()

    async def read(self) -> Label | None:
        url = self._server.url
        try:
            label = Label.read(await self._server.label())
        except Refused as error:
            if error.status != 404:
                raise
            raise UserError(
                f"The server at {url} has no routes for weights. It must be vLLM 0.36, "
                "started with VLLM_SERVER_DEV_MODE=1, as `padless serve` does."
            ) from None
        if self.has_begun and label and label.run != self.label.run:
            raise UserError(f"Another run has taken the vLLM server at {url}. Give each its own.")
        return label

    async def write(self, version: int, changed: bool) -> None:
        async with self._writing:
            self.label = replace(self.label, version=version, changed=changed)
            await self._server.set_label(self.label)
            self.has_begun = True

    async def require_ended(self, earlier: Label) -> None:
        """A run that was killed has left its label. One that is alive puts it back."""
        await self._server.set_label(asked := replace(earlier, free=True))
        deadline = time.monotonic() + SECONDS_TO_ANSWER
        while time.monotonic() < deadline:
            await asyncio.sleep(POLL_SECONDS)
            if await self.read() != asked:
                raise UserError(
                    f"Another run is using the vLLM server at {self._server.url}. Give each its own."
                )

    async def keep(self) -> NoReturn:
        """Answers `require_ended`, whatever else this run is waiting for."""
        while True:
            await asyncio.sleep(POLL_SECONDS)
            with suppress(Unavailable, Refused):
                if self.has_begun and (label := await self.read()) and label.free:
                    async with self._writing:
                        await self._server.set_label(self.label)

    async def end(self) -> Label | None:
        """So that the next run need not wait for an answer. None if the server is not this run's."""
        if self.has_begun and (label := await self.read()):
            await self._server.set_label(replace(label, free=True))
            return label
        return None
