"""Keeps each vLLM server on the run's latest weights, and verifies every update by its log-probs.

A run writes its name and a version number into the server's `weight_version` string. vLLM returns that string
with every token that it samples, which tells the run whose weights produced the token.
"""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn, TypeVar

from padless.batch import Sequence
from padless.engines.vllm.checks import ProbeLogprobs, ServerRequirements, check_server
from padless.engines.vllm.client import RequestRefused, ServerUnavailable, StallDetector, VllmClient
from padless.engines.vllm.images import ImageUploader
from padless.errors import UserError

T = TypeVar("T")
LOADING = -1  # the version number while a server has no usable weights of this run
POLL_SECONDS = 0.25  # between two reads of a server's weight version
SECONDS_TO_ANSWER = 8 * POLL_SECONDS  # for a run that may still be using the server
SECONDS_TO_RELEASE = 5
EXACT_GAP = 1e-4  # a gap that only the same weights give, in fp32


@dataclass(frozen=True)
class WeightVersion:
    """The contents of a server's `weight_version` string: whose weights it holds, and which version."""

    model: str  # a digest of the weights that the run started from
    run: str
    number: int = LOADING
    changed: bool = False  # whether the server's base weights were replaced, which an adapter does not do
    tower: bool = False  # whether the run replaces the vision tower's weights too
    free: bool = False  # the run has ended, or another run is asking whether it has

    def __str__(self) -> str:
        parts = ["padless", self.model, self.run, str(self.number)]
        return "/".join([*parts, *(flag for flag in ("changed", "tower", "free") if getattr(self, flag))])

    @classmethod
    def parse(cls, text: str | None) -> "WeightVersion | None":
        """Parse a `weight_version` string. Return None if no run has written one since the server started."""
        match = re.fullmatch(r"padless/(\w+)/(\w+)/(-?\d+)(/changed)?(/tower)?(/free)?", text or "")
        return cls(match[1], match[2], int(match[3]), *map(bool, match.groups()[3:])) if match else None

    def number_in(self, text: str | None) -> int:
        """Return the version number in a `weight_version` string, or `LOADING` if it is not this run's."""
        other = WeightVersion.parse(text)
        return other.number if other and other.run == self.run else LOADING


class ServerLease:
    """A run's exclusive claim on a vLLM server, held by writing its id into the server's `weight_version`.

    A killed run leaves its id behind. So a new run appends "/free" to that string and waits: if the earlier
    run is still alive, it removes the suffix, and the new run stops with an error.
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

    async def keep_alive(self) -> NoReturn:
        """Keep this run's claim on the server, by undoing the "free" mark that other runs set to test it."""
        while True:
            await asyncio.sleep(POLL_SECONDS)
            with suppress(ServerUnavailable, RequestRefused):
                if self.has_begun and (version := await self.read()) and version.free:
                    async with self._write_lock:
                        await self._server.set_weight_version(self.version)

    async def release(self) -> WeightVersion | None:
        """Mark the server as free for the next run. Return its weight version, if that is this run's."""
        if self.has_begun and (version := await self.read()):
            await self._server.set_weight_version(replace(version, free=True))
            return version
        return None


@dataclass(frozen=True)
class WeightUpdate:
    """One version of the policy's weights, in a form that a server can load."""

    number: int
    logprobs: list[float]  # the trainer's log-probs of the probe, which the server must reproduce
    folder: Path | None = None  # the full weights; with an adapter, None if the server's base is right
    adapter: Path | None = None
    send: Callable[[VllmClient], Awaitable[None]] | None = None  # transfers the weights, in place of a folder
    is_trial: bool = False  # whether the weights are perturbed, to test that the server follows


class WeightsNotLoaded(UserError):
    """The server refused the weights, or accepted them but does not compute with them."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class WeightSyncer:
    """Sends weight updates to one server, and again after a restart. It runs only on the main rank."""

    def __init__(
        self,
        server: VllmClient,
        weight_version: WeightVersion,
        requirements: ServerRequirements,
        max_gap: float,
    ) -> None:
        self.server, self._requirements, self._max_gap = server, requirements, max_gap
        self.lease, self._stall_detector = ServerLease(server, weight_version), StallDetector(server)
        self._uploader = ImageUploader(server, requirements.images)
        self.oldest_needed = LOADING  # no earlier version's folder will be read again
        self._verified_number = LOADING
        self._update_completed = False  # whether the last update got as far as passing its check
        self._folder: Path | None = None  # the one that the server has loaded
        self._changed = False  # whether the server's base weights have been replaced
        self._server_checked = self._has_adapter = False
        self._last_probe: ProbeLogprobs | None = None  # from when the server's log-probs last changed
        self._woken, self._progress = asyncio.Event(), asyncio.Condition()

    async def claim(self, logprobs: list[float] | None, on_wait: Callable[[str], None]) -> bool:
        """Check that the server is free and suitable. Return whether it holds the run's starting model.

        `logprobs` are the starting model's on a short test text, or None if no fresh server could have that
        model. `on_wait` is called with a message if the server is not up yet.
        """
        subject, name = f"The vLLM server at {self.server.url}", self._requirements.model
        earlier = await self._retrying(self.lease.read, on_wait)
        if earlier and earlier.model != self.lease.version.model:
            raise UserError(
                f"{subject} was last used by a run with a different base model. Restart it on {name}."
            )
        if earlier and earlier.tower and not self.lease.version.tower:
            raise UserError(
                f"{subject} has the vision tower of an earlier run with model.train_vision=true, and this "
                "run sends none. Restart it."
            )
        if earlier and not earlier.free:
            await self._retrying(lambda: self.lease.require_ended(earlier))
        self._changed = bool(earlier and earlier.changed)
        # If the previous run left a weight load unfinished, a request could crash the server. In that case
        # leave it paused, and check it after the next load.
        if not (earlier and earlier.changed and earlier.number == LOADING):
            await self._retrying(self._check)
        if self._changed or logprobs is None:
            return False
        server_logprobs = await self._retrying(lambda: self._score(adapter=False))
        self._last_probe = probe = ProbeLogprobs(logprobs, server_logprobs)
        text = len(self._requirements.probe) - 1  # any further log-probs follow a test image
        if logprobs[text:] and ProbeLogprobs(logprobs[:text], server_logprobs[:text]).gap <= self._max_gap:
            self._require_same_image(ProbeLogprobs(logprobs[text:], server_logprobs[text:]))
        if not probe.gap <= self._max_gap:
            raise UserError(
                f"{subject} does not seem to hold {name}: its log-probs differ from the trainer's by "
                f"{probe.gap:.2g} per token. Start it on that model and --revision, without --quantization, "
                "and with a --dtype that matches train.precision. Or raise engine.max_logprob_gap from "
                f"{self._max_gap:g}."
            )
        if probe.gap < EXACT_GAP:
            return True
        # In bf16, a model and its fine-tune may differ by less than rounding, so compare their names too.
        card = await self._retrying(self.server.model_card)
        return self._requirements.is_named_by(card["root"])

    async def check_images(self, probe: Sequence, logprobs: list[float], adapter: bool) -> None:
        """Raise unless the server gives the reply in `probe`, which follows an image, these log-probs."""
        scored = await self._retrying(lambda: self._score_reply(probe, adapter))
        self._require_same_image(ProbeLogprobs(logprobs, scored))

    async def sync(self, update: WeightUpdate) -> None:
        """Make the server load `update` unless it already has, retrying while it is unavailable."""
        await self._retrying(lambda: self._sync_once(update))

    async def follow(self, latest: Callable[[], WeightUpdate]) -> NoReturn:
        """Keep the server on the weights that `latest()` returns, checking after every `wake`.

        It also checks at regular intervals, so that `engine.timeout` starts counting as soon as an idle
        server hangs or restarts.
        """
        while True:
            self._woken.clear()
            await self._retrying(lambda: self._sync_once(latest()))
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self._woken.wait()

    def wake(self) -> None:
        self._woken.set()

    def is_behind(self, number: int) -> bool:
        return self._verified_number < number

    async def wait_until_verified(self, number: int) -> None:
        async with self._progress:
            await self._progress.wait_for(lambda: self._verified_number >= number)

    async def release(self) -> None:
        """Leave the server ready for another run, if it answers in time."""
        with suppress(ServerUnavailable, UserError, TimeoutError):
            async with asyncio.timeout(SECONDS_TO_RELEASE):
                if weight_version := await self.lease.release():
                    if weight_version.number != LOADING:
                        await self.server.resume()
                    if self._has_adapter:  # its folder is about to be removed
                        await self.server.unload_adapter()

    async def _sync_once(self, update: WeightUpdate) -> None:
        """Pause the server, load the weights, clear its prefix cache, resume it and verify the result."""
        server, lease, weight_version = self.server, self.lease, await self.lease.read()
        if self._update_completed and self._verified_number == update.number and weight_version:
            return
        if lease.has_begun and not weight_version:  # it has restarted, and perhaps with other flags
            self._folder, self._changed, self._last_probe = None, False, None
            server.restarts += 1
            await self._check()
        self.oldest_needed, self._update_completed = update.number, False
        self._changed |= bool(update.folder or update.send)
        await server.pause()
        await lease.write(LOADING, self._changed)
        await self._load(update)
        await server.clear_prefix_cache()
        # Send the verification request before announcing the new weight version. Otherwise it would queue
        # behind the rollout's requests, which wait for that version.
        scoring = asyncio.ensure_future(self._score(bool(update.adapter)))
        try:
            await lease.write(update.number, self._changed)
            await server.resume()
            if not self._server_checked:
                await self._check()
            await self._verify(update, scoring)
        finally:
            scoring.cancel()
            await asyncio.gather(scoring, return_exceptions=True)
        async with self._progress:
            self._verified_number, self._update_completed = update.number, True
            self._progress.notify_all()

    async def _load(self, update: WeightUpdate) -> None:
        try:
            if update.send:
                await update.send(self.server)
            if update.folder and update.folder != self._folder:
                self._folder = None
                await self.server.load_weights(update.folder)
                self._folder = update.folder
            if update.adapter:
                await self.server.load_adapter(update.adapter)
                self._has_adapter = True
        except RequestRefused as error:
            no_route = error.status == 404 and "Not Found" in error.reason
            is_off = update.adapter and (no_route or "--enable-lora" in error.reason)
            reason = "the server has no --enable-lora with runtime updates" if is_off else error.reason
            raise self._not_loaded_error(update, reason) from None

    async def _score(self, adapter: bool) -> list[float]:
        probe, image_probe = self._requirements.probe, self._requirements.image_probe
        logprobs = await self._stall_detector.watch(self.server.prompt_logprobs(probe, adapter))
        return logprobs + (await self._score_reply(image_probe, adapter) if image_probe else [])

    async def _score_reply(self, probe: Sequence, adapter: bool) -> list[float]:
        """Return the server's log-probs of the reply to a prompt with an image."""

        async def score() -> list[float]:
            self._uploader.forget()
            prompt = await self._uploader.prepare(probe.tokens, adapter)
            return (await self.server.prompt_logprobs(prompt, adapter))[probe.prompt_length - 1 :]

        with suppress(RequestRefused):  # after evicting an image, the server may fail its upload once
            return await self._stall_detector.watch(score())
        return await self._stall_detector.watch(score())

    async def _verify(self, update: WeightUpdate, scoring: Awaitable[list[float]]) -> None:
        """Raise unless the server's log-probs of a short test text match the trainer's."""
        try:
            probe = ProbeLogprobs(update.logprobs, await scoring)
        except RequestRefused:
            await self._require_weights()
            raise
        if self._last_probe and probe.server_unchanged_since(self._last_probe, update.is_trial):
            await self._require_weights()
            raise self._not_loaded_error(update, "its log-probs did not change with the weights")
        if not probe.gap <= self._max_gap:
            await self._require_weights()
            raise self._not_loaded_error(
                update,
                f"its log-probs differ from the trainer's by {probe.gap:.2g} per token",
                f" Its --dtype must be that of train.precision. engine.max_logprob_gap is {self._max_gap:g}.",
            )
        if not update.is_trial and not (self._last_probe and self._last_probe.server == probe.server):
            self._last_probe = probe

    def _require_same_image(self, probe: ProbeLogprobs) -> None:
        """Raise unless the server's log-probs after a test image match the trainer's."""
        if not probe.gap <= self._max_gap:
            raise UserError(
                f"The vLLM server at {self.server.url} sees images differently from the trainer: after a "
                f"test image, its log-probs differ by {probe.gap:.2g} per token. Start it on "
                f"{self._requirements.model} with --no-mm-device-do-normalize, as `padless serve` does, or "
                f"set engine=local. Or raise engine.max_logprob_gap from {self._max_gap:g}."
            )

    def _not_loaded_error(self, update: WeightUpdate, reason: str, more: str = "") -> WeightsNotLoaded:
        subject = f"The weights did not arrive at the vLLM server at {self.server.url}"
        return WeightsNotLoaded(f"{subject}: {reason}. {_advice(update, reason)}{more}", reason)

    async def _require_weights(self) -> None:
        """Raise `ServerUnavailable` if the server has restarted, so that the update is retried."""
        if not await self.lease.read():
            raise ServerUnavailable("it lost the weights")

    async def _check(self) -> None:
        await self.server.resume()  # a run may have been killed in the middle of an update
        await check_server(self.server, self._requirements)
        self._server_checked = True

    async def _retrying(
        self, attempt: Callable[[], Awaitable[T]], on_wait: Callable[[str], None] | None = None
    ) -> T:
        """Repeat `attempt` while the server is unavailable, until it has stalled for `engine.timeout`."""
        server = self.server
        with self._stall_detector.track_request():
            while True:
                try:
                    return await attempt()
                except ServerUnavailable as problem:
                    if self._stall_detector.has_timed_out:
                        raise server.timeout_error(problem) from None
                if on_wait:
                    on_wait(f"Waiting up to {server.timeout:g} s for the vLLM server at {server.url}.")
                    on_wait = None
                await asyncio.sleep(POLL_SECONDS)


def _advice(update: WeightUpdate, reason: str) -> str:
    """Return advice for the user on a weight update that the server failed to load."""
    if update.send:
        if "not configured" in reason:
            return "It needs the --weight-transfer-config of `padless serve`. Or set engine.transfer=auto."
        return "Its log has the details, and more with NCCL_DEBUG=WARN. Or set engine.transfer=auto."
    if "direct reload" in reason:  # which needs a multimodal model's frozen encoders in every update
        return "Start it with VLLM_RELOAD_MODE=layerwise, as `padless serve` does."
    folder = (update.adapter or update.folder or Path()).parent
    advice = f"It must be able to read {folder}, which engine.folder can change."
    if update.adapter:
        advice += " Start it with `padless serve`, or set engine.transfer=folder."
    return advice
