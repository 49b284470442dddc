"""Samples on vLLM servers, and keeps them on the weights that are being trained."""

import math
import secrets
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from padless.config import RunConfig
from padless.engines.background import BackgroundLoop, gather_or_cancel
from padless.engines.interface import Request, SampleFn
from padless.engines.vllm.checks import ServerRequirements, adapted_kinds, perturb_weights
from padless.engines.vllm.client import VllmClient, new_session
from padless.engines.vllm.lora import why_no_adapter
from padless.engines.vllm.nccl import WeightBroadcaster
from padless.engines.vllm.sampling import VllmSampler
from padless.engines.vllm.weight_sync import WeightFolders, WeightsNotLoaded, WeightSyncer, WeightUpdate
from padless.engines.vllm.weight_version import WeightVersion
from padless.errors import Diverged
from padless.model.heads import Policy
from padless.parallel.fsdp import ParallelModel

T = TypeVar("T")
# In nats a token. A server with the right weights is within 1e-4 of the trainer in fp32.
MAX_GAPS = {torch.float32: 0.01, torch.bfloat16: 0.25}


class VllmEngine:
    """Its methods are collective. Every rank samples, and the main one alone changes a server."""

    def __init__(
        self,
        cfg: RunConfig,
        weights: ParallelModel[Policy],
        expected: ServerRequirements,
        score_probe: Callable[[], list[float]],
        steps_done: Callable[[], int],
        folder: Path,
    ) -> None:
        self.cfg, self.weights, self.ranks = cfg, weights, weights.ranks
        self._expected, self._score_probe, self._steps_done = expected, score_probe, steps_done
        self.max_gap = cfg.engine.max_logprob_gap or MAX_GAPS[weights.dtype]
        self.sends_adapter, self.why_no_adapter = False, ""
        self._sends_nothing = False
        self._run = self.ranks.gather(secrets.token_hex(6))[0]
        self._copies = WeightFolders(folder, self._run, weights, cfg)
        self._latest = WeightUpdate(-1, [])
        self._sent: int | None = None  # the weights' own count of changes, when they were last sent
        self._steps: dict[int, int] = {}  # by version: after how many steps it was last the policy
        self._seconds = dict.fromkeys(
            ("waiting_for_generation", "waiting_for_training", "sending_weights"), 0.0
        )
        self._playing, self._counted = 0, time.perf_counter()
        self._samplers: list[VllmSampler] = []
        self._updaters: list[WeightSyncer] = []
        self._background = BackgroundLoop(self.ranks)
        over_nccl = cfg.engine.transfer == "nccl"
        self._broadcaster = WeightBroadcaster(weights, cfg.model, self._background) if over_nccl else None
        self._background.start(self._open()).result()

    @property
    def transfer(self) -> str:
        if self._sends_nothing:
            return "it holds the model"
        if self._broadcaster:
            return "weights go over NCCL"
        return f"weights go {'as an adapter' if self.sends_adapter else 'through a folder'}"

    def connect(self, can_hold_start: bool, say: Callable[[str], None]) -> None:
        """Checks the servers against the starting model, and that they follow a change of its weights."""
        logprobs = self._score_probe()
        claims = (each.claim(logprobs if can_hold_start else None, say) for each in self._updaters)
        hold_start = all(self.ranks.gather(all(self._do(gather_or_cancel(*claims)))))
        for updater in self._updaters:
            self._background.keep_running(updater.lease.keep())
        self._sends_nothing = hold_start and not self.weights.masters  # in an evaluation
        if self.weights.masters and self.cfg.lora.rank and self.cfg.engine.transfer == "auto":
            self.why_no_adapter = why_no_adapter(self.weights) or self._try_adapter(hold_start)
        if self.weights.masters and not self.sends_adapter:
            with perturb_weights(self.weights):
                self._send(is_trial=True)
        self._send()
        for updater in self._updaters:
            self._background.keep_running(updater.follow(lambda: self._latest))

    def start(self, play: Callable[[SampleFn], Coroutine[Any, Any, T]]) -> Future[T]:
        """Begins `play` in the background. It samples from the present weights or later ones."""
        self._publish_if_changed()
        return self._background.start(self._play(play, self._latest.number))

    def wait(self, future: Future[T]) -> T:
        self._publish_if_changed()
        with self._timing("waiting_for_generation"):
            return self._background.wait(future, self._broadcast)

    def version_to_step(self, version: int) -> int:
        return self._steps[version]

    def clock(self) -> dict[str, float]:
        """Seconds so far. Generation waits for training whenever this rank has no episode in play."""
        return self._background.start(self._read_clock()).result()

    def close(self) -> None:
        """Not collective."""
        try:
            self._background.close(self._close)
        finally:
            self._copies.remove_all()
            if self._broadcaster:
                self._broadcaster.close()

    async def _open(self) -> None:
        engine, expected = self.cfg.engine, self._expected
        self._session, concurrency = new_session(), math.ceil(engine.concurrency / len(engine.urls))
        # Over NCCL a restarted server has to wait while training runs, which is not its fault.
        now = self._background.seconds_waited if self._broadcaster else time.monotonic
        for number, url in enumerate(engine.urls):
            server = VllmClient(url, self._session, engine.timeout, now)
            label = WeightVersion(expected.digest, f"{self._run}_{number}")
            self._samplers.append(VllmSampler(server, label, expected, concurrency))
            if self.ranks.is_main:
                self._updaters.append(WeightSyncer(server, label, expected, self.max_gap))

    async def _read_clock(self) -> dict[str, float]:
        self._count_idle_time()
        return dict(self._seconds)

    def _count_idle_time(self) -> None:
        now = time.perf_counter()
        self._seconds["waiting_for_training"] += 0 if self._playing else now - self._counted
        self._counted = now

    async def _close(self) -> None:
        await gather_or_cancel(*(updater.release() for updater in self._updaters))
        await self._session.close()

    async def _play(self, play: Callable[[SampleFn], Coroutine[Any, Any, T]], version: int) -> T:
        async def sample(request: Request, group: int) -> None:
            await self._samplers[group % len(self._samplers)].sample(request, version, self.sends_adapter)

        self._count_idle_time()
        self._playing += 1
        try:
            result = await play(sample)
            await gather_or_cancel(*(updater.has_verified(version) for updater in self._updaters))
            return result
        finally:
            self._count_idle_time()
            self._playing -= 1

    def _try_adapter(self, hold_start: bool) -> str:
        """Why the servers cannot take one, if they cannot."""
        if not hold_start:
            self._send()
            self._copies.base = self._latest.folder
        self.sends_adapter = True
        # vLLM passes over a kind of layer that it does not adapt. bf16 shows that only one kind at a time.
        for kind in adapted_kinds(self.weights):
            try:
                with perturb_weights(self.weights, kind):
                    self._send(is_trial=True)
            except WeightsNotLoaded as error:
                self.sends_adapter, self._copies.base = False, None
                return f"with one on {kind}, {error.reason}"
        return ""

    def _send(self, is_trial: bool = False) -> None:
        self._publish()
        self._do(
            gather_or_cancel(
                *(each.update(replace(self._latest, is_trial=is_trial)) for each in self._updaters)
            )
        )

    def _publish_if_changed(self) -> None:
        if self._sent != self.weights.refresh_count:
            with self._timing("sending_weights"):
                self._publish()
                if self._broadcaster:  # now, as training is about to change the weights
                    self._do(
                        gather_or_cancel(*(each.has_verified(self._latest.number) for each in self._updaters))
                    )
        self._steps[self._latest.number] = self._steps_done()

    def _publish(self) -> None:
        self._copies.remove_before(
            min((each.oldest_needed for each in self._updaters), default=self._latest.number)
        )
        number, logprobs = self._latest.number + 1, self._score_probe()
        if not all(map(math.isfinite, logprobs)):
            raise Diverged("The model's logits are not finite.")
        if self._sends_nothing:
            self._latest = WeightUpdate(number, logprobs)
        elif self._broadcaster:
            self._latest = self._broadcaster.version(number, logprobs)
        else:
            self._latest = self._copies.write(number, logprobs, self.sends_adapter)
        self._sent = self.weights.refresh_count
        for updater in self._updaters:
            self._background.call(updater.wake)

    def _broadcast(self) -> None:
        if self._broadcaster:
            number = self._latest.number
            self._broadcaster.serve(number, sum(each.is_behind(number) for each in self._updaters))

    def _do(self, work: Coroutine[Any, Any, T]) -> T:
        return self._background.wait(self._background.start(work), self._broadcast)

    @contextmanager
    def _timing(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[name] += time.perf_counter() - started
