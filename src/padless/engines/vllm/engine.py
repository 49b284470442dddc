"""The engine that samples on vLLM servers, and sends them the policy's new weights as it trains."""

import asyncio
import math
import secrets
import time
from bisect import bisect_left
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from padless.batch import Sequence
from padless.config import RunConfig
from padless.engines.background import BackgroundLoop, gather_or_cancel
from padless.engines.interface import Request, SampleFn
from padless.engines.vllm.checks import (
    DEFAULT_MAX_STOP_STRINGS,
    ServerRequirements,
    adapted_layer_kinds,
    perturb_weights,
)
from padless.engines.vllm.client import (
    RequestRefused,
    ServerUnavailable,
    StallDetector,
    VllmClient,
    new_session,
)
from padless.engines.vllm.images import ImageUploader
from padless.engines.vllm.lora import find_unservable_tensor, why_no_adapter
from padless.engines.vllm.nccl import WeightBroadcaster
from padless.engines.vllm.weight_folders import WeightFolders
from padless.engines.vllm.weight_sync import (
    LOADING,
    WeightsNotLoaded,
    WeightSyncer,
    WeightUpdate,
    WeightVersion,
)
from padless.errors import Diverged, UserError
from padless.model.fsdp import ParallelModel
from padless.model.heads import Policy

T = TypeVar("T")
POLL_SECONDS = 0.03  # while the server loads weights
RETRY_SECONDS = 0.2
ATTEMPTS = 8  # for a completion that starts and then fails, as one that crashes the server would
# The default of engine.max_logprob_gap, in nats per token.
# A server with the right weights is within 1e-4 of the trainer in fp32.
MAX_GAPS = {torch.float32: 0.01, torch.bfloat16: 0.25}


class VllmSampler:
    """Sends one rank's requests to one server. `semaphore` limits the rank's requests to all servers."""

    def __init__(
        self,
        server: VllmClient,
        weight_version: WeightVersion,
        requirements: ServerRequirements,
        semaphore: asyncio.Semaphore,
    ) -> None:
        self._server, self._weight_version = server, weight_version
        self._semaphore, self._stall_detector = semaphore, StallDetector(server)
        self._options: dict[str, Any] = {
            "ignore_eos": True,  # the server's stop tokens may differ from the chat template's
            "stop_token_ids": requirements.stop_ids,
            "stop": requirements.stop_strings,
            "skip_special_tokens": False,  # a stop string may contain them
            "spaces_between_special_tokens": False,
            "logprobs": 0,
        }
        self._server_version, self._version_lock = LOADING, asyncio.Lock()
        self._decode, self.uploader = requirements.decode, ImageUploader(server, requirements.images)
        # A server refuses more stop strings than its limit, so the rest of a request's are applied here.
        self._spare_stops = max(DEFAULT_MAX_STOP_STRINGS - len(requirements.stop_strings), 0)

    async def sample(self, request: Request, min_version: int, adapter: bool) -> None:
        """Fill in `request` with a completion, sampled from version `min_version` of the weights or later."""
        failures = 0
        with self._stall_detector.track_request():
            while failures < ATTEMPTS:
                await self._wait_for_version(min_version)
                began = asyncio.Event()
                try:
                    async with self._semaphore:
                        chunks = await self._stall_detector.watch(self._stream(request, adapter, began))
                    return self._fill_request(request, chunks, min_version)
                except (ServerUnavailable, RequestRefused) as error:
                    # 404 and 500 are retried: a restarted server answers with them until it has the adapter
                    # again.
                    if isinstance(error, RequestRefused) and error.status not in (404, 500):
                        raise
                    self._server_version, problem = LOADING, str(error)
                    self.uploader.forget(request.prompt)  # the server may have evicted or lost them
                    if began.is_set():
                        failures += 1
                await self._back_off(problem, RETRY_SECONDS)
        raise UserError(
            f"The vLLM server at {self._server.url} failed one completion {ATTEMPTS} times: {problem}."
        )

    async def _stream(self, request: Request, adapter: bool, began: asyncio.Event) -> list[dict[str, Any]]:
        def on_tokens() -> None:
            began.set()
            self._stall_detector.note_progress()

        options = self._options | request.sampling_filter._asdict()
        options.update(max_tokens=request.max_new_tokens, temperature=request.temperature, seed=request.seed)
        options["stop"] = [*options["stop"], *request.stop[: self._spare_stops]]
        if not request.has_images:
            return await self._server.stream(request.prompt.tolist(), adapter, on_tokens, **options)
        prompt = await self.uploader.prepare(request.prompt, adapter)
        began.set()  # so that an image which the server never keeps is not uploaded for ever
        return await self._server.stream(prompt, adapter, on_tokens, **options)

    async def _wait_for_version(self, min_version: int) -> None:
        """Wait until the server reports this run's weights of `min_version` or later."""
        async with self._version_lock:  # one request polls for all
            while self._server_version < min_version:
                try:
                    self._server_version = self._weight_version.number_in(await self._server.weight_version())
                except (ServerUnavailable, RequestRefused) as problem:
                    await self._back_off(problem, RETRY_SECONDS)
                else:
                    if self._server_version < min_version:
                        await self._back_off("it has not loaded the weights", POLL_SECONDS)

    async def _back_off(self, problem: object, seconds: float) -> None:
        """Sleep before a retry, or raise if the server has stalled for `engine.timeout`."""
        if self._stall_detector.has_timed_out:
            raise self._server.timeout_error(problem) from None
        await asyncio.sleep(seconds)

    def _fill_request(self, request: Request, chunks: list[dict[str, Any]], min_version: int) -> None:
        """Validate a streamed completion, and copy it into `request`."""
        url, finish_reason = self._server.url, chunks[-1]["finish_reason"] if chunks else None
        if finish_reason not in ("stop", "length"):
            raise ServerUnavailable(f"it ended a completion with finish_reason {finish_reason!r}")
        if not (spans := chunks[-1].get("weight_versions")):
            raise UserError(
                f"The server at {url} does not report which weight version sampled a completion. Use vLLM "
                "0.36."
            )
        if (oldest := min(self._weight_version.number_in(span["version"]) for span in spans)) < min_version:
            raise ServerUnavailable("it sampled from other weights")
        ids = [token for chunk in chunks for token in chunk["token_ids"]]
        logprobs = [logprob for chunk in chunks for logprob in chunk["logprobs"]["token_logprobs"]]
        if finish_reason == "length" and len(ids) < request.max_new_tokens:
            raise UserError(
                f"The server at {url} cut a completion at {len(ids)} of {request.max_new_tokens} tokens. "
                "Start it with --generation-config vllm, with no max_new_tokens override, and with a "
                f"--max-model-len of at least {len(request.prompt) + request.max_new_tokens}."
            )
        if not all(logprob is not None and logprob > -9999 for logprob in logprobs):  # vLLM's -inf
            raise Diverged("The model's logits are not finite.")
        if length := self._count_tokens_to_stop(ids, request.stop[self._spare_stops :]):
            ids, logprobs, finish_reason = ids[:length], logprobs[:length], "stop"
        request.ids, request.logprobs = ids, logprobs
        request.ended, request.weight_version = finish_reason == "stop", oldest
        # vLLM returns only the sampled tokens' log-probs. Their negated sum is an unbiased estimate of the
        # entropy, unless decoding is greedy.
        request.entropy = -sum(logprobs) if request.temperature else math.nan

    def _count_tokens_to_stop(self, ids: list[int], stops: tuple[str, ...]) -> int:
        """Return how many of `ids` it takes to complete one of the stop strings, or 0 if none occurs."""

        def has_stop(length: int) -> bool:
            text = self._decode(ids[:length])
            return any(stop in text for stop in stops)

        return bisect_left(range(len(ids)), True, key=has_stop) if stops and has_stop(len(ids)) else 0


class VllmEngine:
    """The `RemoteEngine` for `engine=vllm`. Every rank samples, but only the main rank updates the servers.

    All ranks must call `connect`, `check_images`, `start` and `wait`. `score_probe` returns the trainer's
    log-probs of a short test text, which a server must reproduce after each weight update. `folder` is where
    weights are written for the servers, unless they go through shared memory.
    """

    def __init__(
        self,
        cfg: RunConfig,
        weights: ParallelModel[Policy],
        requirements: ServerRequirements,
        score_probe: Callable[[], list[float]],
        steps_done: Callable[[], int],
        folder: Path,
    ) -> None:
        self.cfg, self.weights, self.ranks = cfg, weights, weights.ranks
        self._requirements, self._score_probe, self._steps_done = requirements, score_probe, steps_done
        self.max_gap = cfg.engine.max_logprob_gap or MAX_GAPS[weights.dtype]
        self.sends_adapter, self.why_no_adapter = False, ""
        self._sends_nothing = self._has_synced = False
        self._say: Callable[[str], None] = lambda message: None  # until `connect` ends
        self._run_id = self.ranks.gather(secrets.token_hex(6))[0]
        self._folders = WeightFolders(folder, self._run_id, weights, cfg)
        self._latest = WeightUpdate(-1, [])
        self._sent_refresh_count: int | None = None  # of the weights that were last published
        self._step_by_version: dict[int, int] = {}  # the last step at which each was the policy
        self._seconds = {"waiting_for_generation": 0.0, "waiting_for_training": 0.0, "sending_weights": 0.0}
        self._running_rollouts, self._counted_until = 0, time.perf_counter()
        self._samplers: list[VllmSampler] = []
        self._syncers: list[WeightSyncer] = []
        self._background = BackgroundLoop(self.ranks)
        over_nccl = cfg.engine.transfer == "nccl"
        self._broadcaster = WeightBroadcaster(weights, cfg.model, self._background) if over_nccl else None
        self._background.start(self._open()).result()

    @property
    def transfer(self) -> str:
        """How the weights reach the servers, in words for the run's summary."""
        if self._sends_nothing:
            return "it holds the model"
        if self._broadcaster:
            return "weights go over NCCL"
        return f"{'the adapter goes' if self.sends_adapter else 'weights go'} through {self._folders}"

    def connect(self, can_hold_start: bool, say: Callable[[str], None]) -> None:
        """Reserve and check the servers, choose how to send them weights, and test that with perturbed ones.

        `can_hold_start` is false if a fresh server cannot already have the run's starting weights, as when
        the run starts from an adapter or quantizes its model. `say` prints a message for the user.
        """
        logprobs = self._score_probe()
        claims = (syncer.claim(logprobs if can_hold_start else None, say) for syncer in self._syncers)
        servers_hold_model = all(self.ranks.gather(all(self._run(gather_or_cancel(*claims)))))
        for syncer in self._syncers:
            self._background.start_service(syncer.lease.keep_alive())
        self._sends_nothing = servers_hold_model and not self.weights.masters  # in an evaluation
        if self.weights.masters and self.cfg.lora.rank and self.cfg.engine.transfer == "auto":
            self.why_no_adapter = (
                why_no_adapter(self.cfg.model, self.cfg.lora, self.weights.module.model.config)
                or find_unservable_tensor(self.weights)
                or self._try_adapter(servers_hold_model)
            )
        if self.weights.masters and not self.sends_adapter:
            with perturb_weights(self.weights):
                self._sync_now(is_trial=True)
        self._sync_now()
        for syncer in self._syncers:
            self._background.start_service(syncer.follow(lambda: self._latest))
        self._say = say

    def check_images(self, probe: Sequence, logprobs: list[float]) -> None:
        """Raise unless the servers give the reply in `probe`, which follows an image, these log-probs."""
        checks = (syncer.check_images(probe, logprobs, self.sends_adapter) for syncer in self._syncers)
        self._run(gather_or_cancel(*checks))

    def start(self, run_episodes: Callable[[SampleFn], Coroutine[Any, Any, T]]) -> Future[T]:
        self._publish_if_changed()
        return self._background.start(self._run_rollout(run_episodes, self._latest.number))

    def wait(self, future: Future[T]) -> T:
        self._publish_if_changed()
        with self._timing("waiting_for_generation"):
            return self._background.wait(future, self._send_pending_broadcasts)

    def version_to_step(self, weight_version: int) -> int:
        return self._step_by_version[weight_version]

    def clock(self) -> dict[str, float]:
        """Return the cumulative seconds for each of three timers, by name.

        The timers count the trainer's wait for completions, the time to send weights, and
        `waiting_for_training`: the time in which this rank had no episodes in progress on the servers.
        """
        return self._background.start(self._read_clock()).result()

    def close(self) -> None:
        """Free the servers for other runs, and delete the weight files. It waits for no other rank."""
        try:
            self._background.close(self._close)
        finally:
            self._folders.remove_all()
            if self._broadcaster:
                self._broadcaster.close()

    async def _open(self) -> None:
        engine, requirements = self.cfg.engine, self._requirements
        # One limit for all servers, since a rank's prompts may all go to the same one.
        self._session, semaphore = new_session(), asyncio.Semaphore(engine.concurrency)
        # Over NCCL, a restarted server gets no weights while the trainer is busy. So only the time in which
        # the trainer waits for the servers counts towards `engine.timeout`.
        now = self._background.seconds_waited if self._broadcaster else time.monotonic
        for number, url in enumerate(engine.urls):
            server = VllmClient(url, self._session, engine.timeout, now)
            weight_version = WeightVersion(
                requirements.digest, f"{self._run_id}_{number}", tower=bool(self.weights.tower)
            )
            self._samplers.append(VllmSampler(server, weight_version, requirements, semaphore))
            if self.ranks.is_main:
                self._syncers.append(WeightSyncer(server, weight_version, requirements, self.max_gap))

    async def _read_clock(self) -> dict[str, float]:
        self._count_idle_time()
        return dict(self._seconds)

    def _count_idle_time(self) -> None:
        now = time.perf_counter()
        if not self._running_rollouts:
            self._seconds["waiting_for_training"] += now - self._counted_until
        self._counted_until = now

    async def _close(self) -> None:
        await gather_or_cancel(*(syncer.release() for syncer in self._syncers))
        await self._session.close()

    async def _run_rollout(
        self, run_episodes: Callable[[SampleFn], Coroutine[Any, Any, T]], version: int
    ) -> T:
        async def sample(request: Request, group: int) -> None:
            await self._samplers[group % len(self._samplers)].sample(request, version, self.sends_adapter)

        for sampler in self._samplers:
            sampler.uploader.forget()
        self._count_idle_time()
        self._running_rollouts += 1
        try:
            result = await run_episodes(sample)
            await self._wait_until_verified(version)
            return result
        finally:
            self._count_idle_time()
            self._running_rollouts -= 1

    async def _wait_until_verified(self, version: int) -> None:
        await gather_or_cancel(*(syncer.wait_until_verified(version) for syncer in self._syncers))

    def _try_adapter(self, servers_hold_model: bool) -> str:
        """Test that the servers apply a LoRA adapter. Return why they do not, or "" if they do."""
        if not servers_hold_model:
            self._sync_now()
            self._folders.base = self._latest.folder
        self.sends_adapter = True
        # vLLM silently skips adapter layers that it does not support. bf16 rounding could hide one such layer
        # among the rest, so test each kind (such as `q_proj`) alone.
        for kind in adapted_layer_kinds(self.weights):
            try:
                with perturb_weights(self.weights, kind):
                    self._sync_now(is_trial=True)
            except WeightsNotLoaded as error:
                self.sends_adapter, self._folders.base = False, None
                return f"with an adapter on {kind}, {error.reason}"
        return ""

    def _sync_now(self, is_trial: bool = False) -> None:
        """Send the current weights to every server, and wait until all have loaded them.

        Only a load shows whether a server sees this process's shared memory, which one in another container,
        behind a tunnel or of another user does not. So if the first load fails, the disk is tried too.
        """

        def sync() -> None:
            self._publish()
            update = replace(self._latest, is_trial=is_trial)
            self._run(gather_or_cancel(*(syncer.sync(update) for syncer in self._syncers)))
            self._has_synced = True

        try:
            sync()
        except WeightsNotLoaded:
            if self._has_synced or not self._folders.can_leave_shared_memory:
                raise
            self._folders.why_not_shared = "vLLM cannot read this process's shared memory"
            try:
                sync()
            except WeightsNotLoaded:
                self._folders.why_not_shared = ""  # the failure has another cause
                raise

    def _publish_if_changed(self) -> None:
        if self._sent_refresh_count != self.weights.refresh_count:
            with self._timing("sending_weights"):
                self._publish()
                if self._broadcaster:  # now, as training is about to change the weights
                    self._run(self._wait_until_verified(self._latest.number))
        self._step_by_version[self._latest.number] = self._steps_done()

    def _publish(self) -> None:
        """Give the current weights a new version number, and start sending them in the background."""
        oldest_needed = min((syncer.oldest_needed for syncer in self._syncers), default=self._latest.number)
        self._folders.remove_before(oldest_needed)
        number, logprobs = self._latest.number + 1, self._score_probe()
        if not all(map(math.isfinite, logprobs)):
            raise Diverged("The model's logits are not finite.")
        if self._sends_nothing:
            self._latest = WeightUpdate(number, logprobs)
        elif self._broadcaster:
            self._latest = self._broadcaster.prepare_update(number, logprobs)
        else:
            before = self.transfer
            self._latest = self._folders.write(number, logprobs, self.sends_adapter)
            if self.transfer != before:
                self._say(f"From now on, {self.transfer}.")
        self._sent_refresh_count = self.weights.refresh_count
        for syncer in self._syncers:
            self._background.call_soon(syncer.wake)

    def _send_pending_broadcasts(self) -> None:
        if self._broadcaster:
            number = self._latest.number
            self._broadcaster.send_pending(number, sum(syncer.is_behind(number) for syncer in self._syncers))

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the background loop, and wait for it on all ranks."""
        return self._background.wait(self._background.start(work), self._send_pending_broadcasts)

    @contextmanager
    def _timing(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[name] += time.perf_counter() - started
