"""The string that a run stores in a vLLM server's `weight_version`, and the lease that is built on it.

vLLM returns that string with every token that it samples, which tells the run whose weights produced the
token.
"""

import asyncio
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NoReturn

from padless.engines.vllm.client import RequestRefused, ServerUnavailable, VllmClient
from padless.errors import UserError

LOADING = -1  # the version number while a server has no usable weights of this run
POLL_SECONDS = 0.25  # between two reads of a server's weight version
SECONDS_TO_ANSWER = 8 * POLL_SECONDS  # for a run that may still be using the server


@dataclass(frozen=True)
class WeightVersion:
    """The contents of a server's `weight_version` string: whose weights it holds, and which version."""

    model: str  # a digest of the weights that the run started from
    run: str
    number: int = LOADING
    changed: bool = False  # whether the server's base weights were replaced, which an adapter does not do
    free: bool = False  # the run has ended, or another run is asking whether it has

    def __str__(self) -> str:
        parts = ["padless", self.model, self.run, str(self.number)]
        if self.changed:
            parts.append("changed")
        if self.free:
            parts.append("free")
        return "/".join(parts)

    @classmethod
    def parse(cls, text: str | None) -> "WeightVersion | None":
        """Parse a `weight_version` string. Return None if no run has written one since the server started."""
        match = re.fullmatch(r"padless/(\w+)/(\w+)/(-?\d+)(/changed)?(/free)?", text or "")
        return cls(match[1], match[2], int(match[3]), bool(match[4]), bool(match[5])) if match else None

    def number_in(self, text: str | None) -> int:
        """Return the version number in a `weight_version` string, or `LOADING` if it is not this run's."""
        other = WeightVersion.parse(text)
        return other.number if other and other.run == self.run else LOADING


class ServerLease:
    """A run's exclusive claim on a server, which it holds by writing its name into `weight_version`.

    A killed run leaves its name behind. So a new run marks the weight version as free and waits: a run that
    is still alive removes the mark.
    """

    def __init__(self, server: VllmClient, version: WeightVersion) -> None:
        self._server, self.version = server, version  # as it was last written
        self.has_begun, self._write_lock = False, asyncio.Lock()

    async def read(self) -> WeightVersion | None:
        """Return the server's weight version, and raise if another run has taken the server from this one."""
        url = self._server.url
        try:
            version = WeightVersion.parse(await self._server.weight_version())
        except RequestRefused as error:
            if error.status != 404:
                raise
            raise UserError(
                f"The server at {url} has no routes for updating weights. It must be vLLM 0.36, "
                "started with VLLM_SERVER_DEV_MODE=1, as `padless serve` does."
            ) from None
        if self.has_begun and version and version.run != self.version.run:
            raise UserError(f"Another run has taken the vLLM server at {url}. Give each run its own server.")
        return version

    async def write(self, number: int, changed: bool) -> None:
        async with self._write_lock:
            self.version = replace(self.version, number=number, changed=changed)
            await self._server.set_weight_version(self.version)
            self.has_begun = True

    async def require_ended(self, earlier: WeightVersion) -> None:
        """Raise if the run that wrote `earlier` is still using the server."""
        marked = replace(earlier, free=True)
        await self._server.set_weight_version(marked)
        deadline = time.monotonic() + SECONDS_TO_ANSWER
        while time.monotonic() < deadline:
            await asyncio.sleep(POLL_SECONDS)
            if await self.read() != marked:
                url = self._server.url
                raise UserError(f"Another run is using the vLLM server at {url}. Give each run its own.")

    async def keep_alive(self, on_lost: Callable[[], None]) -> NoReturn:
        """Poll the server, and answer other runs' `require_ended`.

        `on_lost` is called whenever the server does not answer, or has restarted and lost its weight version.
        """
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if not self.has_begun:
                continue
            try:
                version = await self.read()
                if not version:
                    on_lost()
                elif version.free:
                    async with self._write_lock:
                        await self._server.set_weight_version(self.version)
            except (ServerUnavailable, RequestRefused):
                on_lost()

    async def release(self) -> WeightVersion | None:
        """Mark the server as free for the next run. Return its weight version, if that is this run's."""
        if self.has_begun and (version := await self.read()):
            await self._server.set_weight_version(replace(version, free=True))
            return version
        return None
