"""What a run writes in a server's `weight_version`. vLLM returns it with every token that it samples."""

import asyncio
import re
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NoReturn

from padless.engines.vllm.client import RequestRefused, ServerUnavailable, VllmClient
from padless.errors import UserError

LOADING = -1


@dataclass(frozen=True)
class WeightVersion:
    model: str  # a digest of the weights that the run began with
    run: str
    version: int = LOADING
    changed: bool = False  # the server's own weights have been replaced, which an adapter does not do
    free: bool = False  # the run has ended, or another is asking whether it has

    def __str__(self) -> str:
        return (
            f"padless/{self.model}/{self.run}/{self.version}{'/changed' * self.changed}{'/free' * self.free}"
        )

    @classmethod
    def read(cls, text: str | None) -> "WeightVersion | None":
        """None for a server that no run has touched since it started."""
        match = re.fullmatch(r"padless/(\w+)/(\w+)/(-?\d+)(/changed)?(/free)?", text or "")
        return cls(match[1], match[2], int(match[3]), bool(match[4]), bool(match[5])) if match else None

    def version_in(self, text: str | None) -> int:
        """LOADING unless `text` names weights of this run's."""
        other = WeightVersion.read(text)
        return other.version if other and other.run == self.run else LOADING


# MERGED: A server serves one run at a time. Its label says which.

POLL_SECONDS = 0.25  # between two looks at a server's label
SECONDS_TO_ANSWER = 8 * POLL_SECONDS  # for a run that may still be using the server


class ServerLease:
    def __init__(self, server: VllmClient, label: WeightVersion) -> None:
        self._server, self.label = server, label  # as it was last written
        self.has_begun, self._writing = False, asyncio.Lock()

    async def read(self) -> WeightVersion | None:
        url = self._server.url
        try:
            label = WeightVersion.read(await self._server.label())
        except RequestRefused as error:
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

    async def require_ended(self, earlier: WeightVersion) -> None:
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
            with suppress(ServerUnavailable, RequestRefused):
                if self.has_begun and (label := await self.read()) and label.free:
                    async with self._writing:
                        await self._server.set_label(self.label)

    async def end(self) -> WeightVersion | None:
        """So that the next run need not wait for an answer. None if the server is not this run's."""
        if self.has_begun and (label := await self.read()):
            await self._server.set_label(replace(label, free=True))
            return label
        return None
