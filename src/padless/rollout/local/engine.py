"""The engine that samples from the weights being trained, in the same process."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from padless.config import RolloutConfig
from padless.errors import Diverged
from padless.machine import free_gpu_memory
from padless.model.scorers import Policy
from padless.model.weights import Weights
from padless.rollout.engine import Load, Request, Vocabulary
from padless.rollout.local.choice import DecoderChoice
from padless.rollout.local.decoder import Decoder
from padless.rollout.local.keeping import Keeper
from padless.rollout.local.sampling import draw


@dataclass
class Serving:
    """What lasts for one rollout."""

    policy: Policy
    load: Load
    decoder: Decoder | None = None
    waiting: deque[Request] = field(default_factory=deque)
    unfinished: int = 0


@dataclass
class LocalEngine:
    weights: Weights[Policy]
    decoder: DecoderChoice
    vocabulary: Vocabulary
    cfg: RolloutConfig
    _serving: Serving | None = field(default=None, init=False)
    _keeper: Keeper = field(default_factory=Keeper, init=False)

    @contextmanager
    def serving(self, load: Load) -> Iterator[None]:
        with self.weights.whole() as policy:
            self._serving = serving = Serving(policy, load)
            try:
                yield
                if not serving.unfinished and not self.weights.sharded:  # whose whole copy is about to go
                    self._keeper.offer(serving.decoder)
            finally:
                self._serving = serving.decoder = None

    def submit(self, request: Request) -> None:
        if not self._serving:
            raise RuntimeError("Submit requests inside `with engine.serving(load)`.")
        prompt, limit, longest = len(request.prompt), request.max_new_tokens, self._serving.load.longest
        if not (prompt > 0 and 0 < limit <= longest - prompt):
            raise ValueError(
                f"Cannot add up to {limit} tokens to {prompt} under a load of at most {longest}."
            )
        self._serving.waiting.append(request)
        self._serving.unfinished += 1

    @property
    def busy(self) -> bool:
        return bool(self._serving and self._serving.unfinished)

    @torch.inference_mode()
    def advance(self) -> list[Request]:
        if not (serving := self._serving) or not serving.unfinished:
            return []
        if not serving.decoder:  # made here, where the caller expects to run out of memory
            kept = self._keeper.take(serving.policy, serving.load, (self.decoder, self.cfg.cache_gib))
            serving.decoder = kept or self.decoder.make(serving.policy, serving.load, self._budget())
        requests, steps = serving.decoder.schedule(serving.waiting, self.vocabulary.stop_ids)
        for request, drawn in zip(requests, self._burst(serving.decoder, requests, steps)):
            for token, logprob, entropy in drawn:
                if not request.ended:
                    self._append(request, int(token), logprob, entropy)
        finished = [r for r in requests if r.ended or len(r.ids) == r.max_new_tokens]
        serving.decoder.record(finished)
        serving.unfinished -= len(finished)
        return finished

    def _burst(self, decoder: Decoder, requests: list[Request], steps: int) -> list[list[list[float]]]:
        """`[rows, steps, 3]`: tokens, log-probs and entropies. They stay on the device till the end."""
        own = [(request.temperature, request.truncation) for request in requests]
        settings = list(set(own))
        state = [
            (r.ids[-1] if r.ids else int(r.prompt[-1]), len(r.ids), r.key, settings.index(setting))
            for r, setting in zip(requests, own)
        ]
        tokens, generated, keys, which = torch.tensor(state, device=self.weights.ranks.device).T
        drawn: list[torch.Tensor] = []
        for step in range(steps):
            logits = decoder.logits(tokens, step)
            for number, (temperature, truncation) in enumerate(settings):  # nearly always one
                parts = draw(logits, temperature, keys, generated + step, truncation)
                result = torch.stack([part.double() for part in parts], dim=1)
                drawn.append(result.where(which[:, None] == number, drawn.pop()) if number else result)
            tokens = drawn[-1][:, 0].long()
        results = torch.stack(drawn, dim=1).cpu()
        if results.isnan().any():
            raise Diverged("The model's logits are not finite.")
        return results.tolist()

    def _append(self, request: Request, token: int, logprob: float, entropy: float) -> None:
        request.ids.append(token)
        request.logprobs.append(logprob)
        request.entropy += entropy
        request.ended = token in self.vocabulary.stop_ids
        if self.cfg.stop and not request.ended:
            # A token is at least a byte, so a stop string lies within this many of the last tokens.
            reach = 1 + max(len(stop.encode()) for stop in self.cfg.stop)
            tail = self.vocabulary.decode(request.ids[-reach:])
            request.ended = any(stop in tail for stop in self.cfg.stop)

    def _budget(self) -> float:
        device = self.weights.ranks.device
        if self.cfg.cache_gib or device.type == "cpu":
            return (self.cfg.cache_gib or 2) * 2**30
        return free_gpu_memory(device) / 2
