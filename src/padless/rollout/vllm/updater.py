"""Keeps one server on the run's latest weights. Only the main rank has these."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn, TypeVar

from padless.errors import UserError
from padless.rollout.vllm.checks import Expectations, check_server, mean_gap, score
from padless.rollout.vllm.label import LOADING, Label
from padless.rollout.vllm.server import Refused, Server, Unavailable
from padless.rollout.vllm.versions import Version

T = TypeVar("T")
POLL_SECONDS = 0.25  # between two looks at a server's label
SECONDS_TO_ANSWER = 8 * POLL_SECONDS  # for a run that may still be using the server
SECONDS_TO_RELEASE = 5


class NotLoaded(UserError):
    """The server refused the weights, or took them and does not follow them."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class Updater:
    def __init__(self, server: Server, label: Label, expected: Expectations, max_gap: float) -> None:
        self.server, self._label, self._expected, self._max_gap = server, label, expected, max_gap
        self.oldest_needed = LOADING  # no earlier version's folder will be read again
        self._verified = LOADING
        self._is_whole = False  # the last update went through to its check
        self._folder: Path | None = None  # that the server holds
        self._claimed = self._is_checked = self._has_adapter = False
        self._woken, self._progress = asyncio.Event(), asyncio.Condition()

    async def claim(self, logprobs: list[float] | None, on_wait: Callable[[str], None]) -> bool:
        """Whether the server holds the starting model, whose `logprobs` are None if no server could."""
        server, name, max_gap = self.server, self._expected.model, self._max_gap
        earlier = await self._retrying(self._read_label, on_wait)
        if earlier and earlier.model != self._label.model:
            raise UserError(
                f"The vLLM server at {server.url} has served another model's run. Start it again on {name}."
            )
        if earlier and not earlier.free:
            await self._retrying(lambda: self._require_ended(earlier))
        # After a load that failed, a request may crash the server. It stays paused until the next.
        self._label = replace(self._label, changed=bool(earlier and earlier.changed))
        if not (earlier and earlier.changed and earlier.version == LOADING):
            await self._retrying(self._check)
        if self._label.changed or logprobs is None:
            return False
        gap = mean_gap(await self._retrying(lambda: score(server, self._expected.probe)), logprobs)
        if not gap <= max_gap:
            raise UserError(
                f"The vLLM server at {server.url} holds another model than {name}: their log-probs differ by "
                f"{gap:.2g} a token. Start it on that model and --revision, with no --quantization and the "
                f"--dtype of train.precision, or raise engine.max_logprob_gap from {max_gap:g}."
            )
        return True

    async def update(self, version: Version) -> None:
        """Loads `version`, unless the server holds it."""
        await self._retrying(lambda: self._update(version))

    async def follow(self, latest: Callable[[], Version]) -> NoReturn:
        while True:
            self._woken.clear()
            await self._retrying(lambda: self._update(latest()))
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self._woken.wait()

    def wake(self) -> None:
        self._woken.set()

    def is_behind(self, version: int) -> bool:
        return self._verified < version

    async def has_verified(self, version: int) -> None:
        async with self._progress:
            await self._progress.wait_for(lambda: self._verified >= version)

    async def release(self) -> None:
        """So that the next run need not wait to see whether this one is alive."""
        with suppress(Unavailable, UserError, TimeoutError):
            async with asyncio.timeout(SECONDS_TO_RELEASE):
                if self._claimed and (label := await self._read_label()) and label.run == self._label.run:
                    await self.server.set_label(replace(label, free=True))
                    if label.version != LOADING:
                        await self.server.resume()
                    if self._has_adapter:  # whose folder is about to go
                        await self.server.unload_adapter()

    async def _update(self, version: Version) -> None:
        server, label = self.server, await self._read_label()
        if self._is_whole and self._verified == version.number and label == self._label.at(version.number):
            return
        if self._claimed and label and label.run != self._label.run:
            raise UserError(f"Another run has taken the vLLM server at {server.url}. Give each its own.")
        if self._claimed and not label:  # it has restarted, and perhaps with other flags
            self._folder, self._label = None, replace(self._label, changed=False)
            server.restarts += 1
            await self._check()
        self.oldest_needed, self._is_whole = version.number, False
        if version.folder or version.send:
            self._label = replace(self._label, changed=True)
        await server.pause()
        await server.set_label(self._label.at(LOADING))
        self._claimed = True
        await self._load(version)
        await server.clear_prefix_cache()
        await server.set_label(self._label.at(version.number))
        await server.resume()
        if not self._is_checked:
            await self._check()
        await self._verify(version)
        async with self._progress:
            self._verified, self._is_whole = version.number, True
            self._progress.notify_all()

    async def _load(self, version: Version) -> None:
        try:
            if version.send:
                await version.send(self.server)
            if version.folder and version.folder != self._folder:
                self._folder = None
                await self.server.load_weights(version.folder)
                self._folder = version.folder
            if version.adapter:
                await self.server.load_adapter(version.adapter)
                self._has_adapter = True
        except Refused as error:
            no_route = error.status == 404 and "Not Found" in error.reason and version.adapter
            reason = "the server has no --enable-lora with runtime updates" if no_route else error.reason
            raise self._not_loaded(version, reason) from None

    async def _verify(self, version: Version) -> None:
        try:
            theirs = await score(self.server, self._expected.probe, bool(version.adapter))
        except Refused:
            await self._require_held(version)
            raise
        gap = mean_gap(theirs, version.logprobs)
        if version.unlike and mean_gap(theirs, version.unlike) < gap:
            raise self._not_loaded(version, "its log-probs do not follow them")
        if not gap <= self._max_gap:
            await self._require_held(version)
            raise self._not_loaded(
                version,
                f"its log-probs differ from the trainer's by {gap:.2g} a token",
                f" Its --dtype must be that of train.precision. engine.max_logprob_gap is {self._max_gap:g}.",
            )

    def _not_loaded(self, version: Version, reason: str, more: str = "") -> NotLoaded:
        start = f"The weights did not arrive at the vLLM server at {self.server.url}"
        return NotLoaded(f"{start}: {reason}. {_advice(version)}{more}", reason)

    async def _require_held(self, version: Version) -> None:
        if self._label.version_in(await self.server.label()) != version.number:
            raise Unavailable("it lost the weights")

    async def _check(self) -> None:
        await self.server.resume()  # a run may have been killed in the middle of an update
        await check_server(self.server, self._expected)
        self._is_checked = True

    async def _read_label(self) -> Label | None:
        try:
            return Label.read(await self.server.label())
        except Refused as error:
            if error.status != 404:
                raise
            raise UserError(
                f"The server at {self.server.url} has no routes for weights. It must be vLLM 0.36, "
                "started with VLLM_SERVER_DEV_MODE=1, as `padless serve` does."
            ) from None

    async def _require_ended(self, earlier: Label) -> None:
        """A run that is alive puts its label back."""
        await self.server.set_label(asked := replace(earlier, free=True))
        deadline = time.monotonic() + SECONDS_TO_ANSWER
        while time.monotonic() < deadline:
            await asyncio.sleep(POLL_SECONDS)
            if await self._read_label() != asked:
                raise UserError(
                    f"Another run is using the vLLM server at {self.server.url}. Give each its own."
                )

    async def _retrying(
        self, attempt: Callable[[], Awaitable[T]], on_wait: Callable[[str], None] | None = None
    ) -> T:
        deadline = self.server.now() + self.server.timeout
        while True:
            try:
                return await attempt()
            except Unavailable as problem:
                if self.server.now() > deadline:
                    raise self.server.away(problem) from None
                if on_wait:
                    on_wait(
                        f"Waiting up to {self.server.timeout:g} s for the vLLM server at {self.server.url}."
                    )
                    on_wait = None
                await asyncio.sleep(POLL_SECONDS)


def _advice(version: Version) -> str:
    if version.send:
        return "It needs the --weight-transfer-config of `padless serve`. Or set engine.transfer=folder."
    place = (version.adapter or version.folder or Path()).parent
    flags = " Start it with `padless serve`, or set engine.transfer=folder." * bool(version.adapter)
    return f"It must be able to read {place}: engine.folder moves that.{flags}"
