"""The policy's weights at one moment, in a form that a server can load."""

import asyncio
import shutil
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, TypeVar

from padless.config import RunConfig
from padless.engines.vllm.checks import ProbeLogprobs, ServerRequirements, check_server, score_probe
from padless.engines.vllm.client import RequestRefused, ServerUnavailable, StallDetector, VllmClient
from padless.engines.vllm.weight_export import write_adapter, write_weights
from padless.engines.vllm.weight_version import LOADING, POLL_SECONDS, ServerLease, WeightVersion
from padless.errors import UserError
from padless.model.heads import Policy
from padless.parallel.fsdp import ParallelModel


@dataclass(frozen=True)
class WeightUpdate:
    number: int
    logprobs: list[float]  # the trainer's, of the probe
    folder: Path | None = None  # of the whole model. Under an adapter, None if the server's own will do
    adapter: Path | None = None
    send: Callable[[VllmClient], Awaitable[None]] | None = None  # in place of a folder
    is_trial: bool = False  # perturbed, to see that the server follows


class WeightFolders:
    """The folders that servers load. A restarted server is given the latest again, with no collective."""

    def __init__(self, root: Path, run: str, weights: ParallelModel[Policy], cfg: RunConfig) -> None:
        self._root, self._run, self._weights, self._cfg = root, run, weights, cfg
        self._folders: dict[int, Path] = {}
        self.base: Path | None = None  # under the adapters
        self.remove_all()  # which a run that was killed has left

    def write(self, number: int, logprobs: list[float], as_adapter: bool) -> WeightUpdate:
        """Collective. No path is used twice, as vLLM's prefix cache knows an adapter by its path."""
        folder = self._folders[number] = self._root / f"{self._run}_{number}"
        if as_adapter:
            write_adapter(self._weights, self._cfg.model, self._cfg.lora, folder)
            return WeightUpdate(number, logprobs, self.base, folder)
        write_weights(self._weights, self._cfg.model, folder)
        return WeightUpdate(number, logprobs, folder)

    def remove_before(self, number: int) -> None:
        for old in [each for each, folder in self._folders.items() if each < number and folder != self.base]:
            self._remove(self._folders.pop(old))

    def remove_all(self) -> None:
        self._remove(self._root)

    def _remove(self, folder: Path) -> None:
        if self._weights.ranks.is_main:
            shutil.rmtree(folder, ignore_errors=True)


# MERGED: Keeps one server on the run's latest weights. Only the main rank has these.

T = TypeVar("T")
SECONDS_TO_RELEASE = 5
EXACT = 1e-4  # a gap that only the same weights give, in fp32


class WeightsNotLoaded(UserError):
    """The server refused the weights, or took them and does not follow them."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class WeightSyncer:
    def __init__(
        self, server: VllmClient, label: WeightVersion, expected: ServerRequirements, max_gap: float
    ) -> None:
        self.server, self._expected, self._max_gap = server, expected, max_gap
        self.lease, self._silence = ServerLease(server, label), StallDetector(server)
        self.oldest_needed = LOADING  # no earlier version's folder will be read again
        self._verified = LOADING
        self._is_whole = False  # the last update went through to its check
        self._folder: Path | None = None  # that the server holds
        self._changed = self._is_checked = self._has_adapter = False
        self._before: ProbeLogprobs | None = None  # when the server's last moved
        self._woken, self._progress = asyncio.Event(), asyncio.Condition()

    async def claim(self, logprobs: list[float] | None, on_wait: Callable[[str], None]) -> bool:
        """Whether the server holds the starting model, whose `logprobs` are None if no server could."""
        start, name = f"The vLLM server at {self.server.url}", self._expected.model
        earlier = await self._retrying(self.lease.read, on_wait)
        if earlier and earlier.model != self.lease.label.model:
            raise UserError(f"{start} has served another model's run. Start it again on {name}.")
        if earlier and not earlier.free:
            await self._retrying(lambda: self.lease.require_ended(earlier))
        self._changed = bool(earlier and earlier.changed)
        # After a load that failed, a request may crash the server. It stays paused until the next.
        if not (earlier and earlier.changed and earlier.version == LOADING):
            await self._retrying(self._check)
        if self._changed or logprobs is None:
            return False
        self._before = scores = ProbeLogprobs(
            logprobs, await self._retrying(lambda: self._score(adapter=False))
        )
        if not scores.gap <= self._max_gap:
            raise UserError(
                f"{start} holds another model than {name}: their log-probs differ by {scores.gap:.2g} a "
                "token. Start it on that model and --revision, with no --quantization and the --dtype of "
                f"train.precision, or raise engine.max_logprob_gap from {self._max_gap:g}."
            )
        # In bf16 a model and its fine-tune may differ by less than rounding, so there the name decides.
        return scores.gap < EXACT or self._expected.is_named_by(
            (await self._retrying(self.server.model))["root"]
        )

    async def update(self, version: WeightUpdate) -> None:
        """Loads `version`, unless the server holds it."""
        await self._retrying(lambda: self._update(version))

    async def follow(self, latest: Callable[[], WeightUpdate]) -> NoReturn:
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
        with suppress(ServerUnavailable, UserError, TimeoutError):
            async with asyncio.timeout(SECONDS_TO_RELEASE):
                if label := await self.lease.end():
                    if label.version != LOADING:
                        await self.server.resume()
                    if self._has_adapter:  # whose folder is about to go
                        await self.server.unload_adapter()

    async def _update(self, version: WeightUpdate) -> None:
        server, lease, label = self.server, self.lease, await self.lease.read()
        if self._is_whole and self._verified == version.number and label:
            return
        if lease.has_begun and not label:  # it has restarted, and perhaps with other flags
            self._folder, self._changed, self._before = None, False, None
            server.restarts += 1
            await self._check()
        self.oldest_needed, self._is_whole = version.number, False
        self._changed |= bool(version.folder or version.send)
        await server.pause()
        await lease.write(LOADING, self._changed)
        await self._load(version)
        await server.clear_prefix_cache()
        # Asked for before the label lets a rollout's requests in, as the server takes them in order.
        scoring = asyncio.ensure_future(self._score(bool(version.adapter)))
        try:
            await lease.write(version.number, self._changed)
            await server.resume()
            if not self._is_checked:
                await self._check()
            await self._verify(version, scoring)
        finally:
            scoring.cancel()
            await asyncio.gather(scoring, return_exceptions=True)
        async with self._progress:
            self._verified, self._is_whole = version.number, True
            self._progress.notify_all()

    async def _load(self, version: WeightUpdate) -> None:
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
        except RequestRefused as error:
            no_route = error.status == 404 and "Not Found" in error.reason
            is_off = version.adapter and (no_route or "--enable-lora" in error.reason)
            reason = "the server has no --enable-lora with runtime updates" if is_off else error.reason
            raise self._not_loaded(version, reason) from None

    async def _score(self, adapter: bool) -> list[float]:
        return await self._silence.bound(score_probe(self.server, self._expected.probe, adapter))

    async def _verify(self, version: WeightUpdate, scoring: Awaitable[list[float]]) -> None:
        try:
            scores = ProbeLogprobs(version.logprobs, await scoring)
        except RequestRefused:
            await self._require_held()
            raise
        if self._before and scores.stood_still_since(self._before, version.is_trial):
            await self._require_held()
            raise self._not_loaded(version, "its log-probs do not follow the weights")
        if not scores.gap <= self._max_gap:
            await self._require_held()
            raise self._not_loaded(
                version,
                f"its log-probs differ from the trainer's by {scores.gap:.2g} a token",
                f" Its --dtype must be that of train.precision. engine.max_logprob_gap is {self._max_gap:g}.",
            )
        if not version.is_trial and not (self._before and self._before.server == scores.server):
            self._before = scores

    def _not_loaded(self, version: WeightUpdate, reason: str, more: str = "") -> WeightsNotLoaded:
        start = f"The weights did not arrive at the vLLM server at {self.server.url}"
        return WeightsNotLoaded(f"{start}: {reason}. {_advice(version)}{more}", reason)

    async def _require_held(self) -> None:
        if not await self.lease.read():
            raise ServerUnavailable("it lost the weights")

    async def _check(self) -> None:
        await self.server.resume()  # a run may have been killed in the middle of an update
        await check_server(self.server, self._expected)
        self._is_checked = True

    async def _retrying(
        self, attempt: Callable[[], Awaitable[T]], on_wait: Callable[[str], None] | None = None
    ) -> T:
        server = self.server
        with self._silence.request():
            while True:
                try:
                    return await attempt()
                except ServerUnavailable as problem:
                    if self._silence.is_too_long:
                        raise server.away(problem) from None
                if on_wait:
                    on_wait(f"Waiting up to {server.timeout:g} s for the vLLM server at {server.url}.")
                    on_wait = None
                await asyncio.sleep(POLL_SECONDS)


def _advice(version: WeightUpdate) -> str:
    if version.send:
        return "It needs the --weight-transfer-config of `padless serve`. Or set engine.transfer=folder."
    place = (version.adapter or version.folder or Path()).parent
    flags = " Start it with `padless serve`, or set engine.transfer=folder." * bool(version.adapter)
    return f"It must be able to read {place}: engine.folder moves that.{flags}"
