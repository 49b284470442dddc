"""Keeps a decoder's CUDA graphs, and the cache that they read, from one rollout to the next."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from padless.config import RolloutConfig
from padless.engines.interface import Detokenizer, Request, Workload
from padless.engines.local.decoder import Decoder
from padless.engines.local.fast_decoder import FastDecoder
from padless.engines.local.sampling import sample_tokens
from padless.engines.local.select_decoder import DecoderChoice
from padless.errors import Diverged
from padless.model.heads import Policy
from padless.parallel.device import free_gpu_memory
from padless.parallel.fsdp import ParallelModel

SAFE_SHARE = 0.8  # of the GPU's memory. Later updates may be larger than those so far, and leave gaps


class DecoderCache:
    """Holds a decoder only where it fits on top of the most memory that the run had used before it.

    That peak says nothing until an update has run, so nothing is held until the weights have changed.
    """

    def __init__(self) -> None:
        self._decoder: FastDecoder | None = None
        self._made_for: object = None
        self._peak = 0
        self._first_weights: float | None = None
        self._updated = False

    def take(self, policy: Policy, load: Workload, settings: object) -> FastDecoder | None:
        """The decoder that was kept, if it serves. Otherwise its memory is free on return."""
        decoder, self._decoder = self._decoder, None
        weight = policy.model.get_input_embeddings().weight
        if not weight.is_cuda:
            return None
        made_for = settings, [tensor.data_ptr() for tensor in (*policy.parameters(), *policy.buffers())]
        fits = decoder and all(needed <= given for needed, given in zip(load, decoder.load))
        if fits and made_for == self._made_for:
            return decoder
        self._made_for, self._peak = made_for, torch.cuda.max_memory_allocated(weight.device)
        return None

    def offer(self, decoder: Decoder | None) -> None:
        if not (isinstance(decoder, FastDecoder) and decoder.graphs):
            return
        if (device := decoder.cache.device).type != "cuda" or not self._was_updated(decoder.policy):
            return
        ours = free_gpu_memory(device) + torch.cuda.memory_allocated(device)  # not other processes'
        expected = self._peak + decoder.nbytes + decoder.graphs.nbytes
        if max(expected, torch.cuda.max_memory_allocated(device)) <= SAFE_SHARE * ours:
            decoder.forget()
            self._decoder = decoder

    def _was_updated(self, policy: Policy) -> bool:
        if not self._updated and (trained := [p.detach() for p in policy.parameters() if p.requires_grad]):
            weights = float(
                torch.stack([weight.sum(dtype=torch.float32) for weight in trained]).double().sum()
            )
            self._updated = self._first_weights not in (None, weights)
            self._first_weights = weights
        return self._updated


# MERGED: The engine that samples from the weights being trained, in the same process.


@dataclass
class Serving:
    """What lasts for one rollout."""

    policy: Policy
    load: Workload
    decoder: Decoder | None = None
    waiting: deque[Request] = field(default_factory=deque)
    unfinished: int = 0


@dataclass
class LocalEngine:
    weights: ParallelModel[Policy]
    decoder: DecoderChoice
    detokenizer: Detokenizer
    cfg: RolloutConfig
    _serving: Serving | None = field(default=None, init=False)
    _keeper: DecoderCache = field(default_factory=DecoderCache, init=False)

    @contextmanager
    def session(self, load: Workload) -> Iterator[None]:
        with self.weights.unsharded() as policy:
            self._serving = serving = Serving(policy, load)
            try:
                yield
                if not serving.unfinished and not self.weights.sharded:  # whose whole copy is about to go
                    self._keeper.offer(serving.decoder)
            finally:
                self._serving = serving.decoder = None

    def add_request(self, request: Request) -> None:
        if not self._serving:
            raise RuntimeError("Submit requests inside `with engine.session(load)`.")
        prompt, limit, longest = len(request.prompt), request.max_new_tokens, self._serving.load.max_length
        if not (prompt > 0 and 0 < limit <= longest - prompt):
            raise ValueError(
                f"Cannot add up to {limit} tokens to {prompt} under a load of at most {longest}."
            )
        self._serving.waiting.append(request)
        self._serving.unfinished += 1

    @property
    def has_unfinished_requests(self) -> bool:
        return bool(self._serving and self._serving.unfinished)

    @torch.inference_mode()
    def step(self) -> list[Request]:
        if not (serving := self._serving) or not serving.unfinished:
            return []
        if not serving.decoder:  # made here, where the caller expects to run out of memory
            kept = self._keeper.take(serving.policy, serving.load, (self.decoder, self.cfg.cache_gib))
            serving.decoder = kept or self.decoder.make(serving.policy, serving.load, self._budget())
        requests, steps = serving.decoder.schedule(serving.waiting, self.detokenizer.stop_ids)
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
        own = [(request.temperature, request.sampling_filter) for request in requests]
        settings = list(set(own))
        state = [
            (r.ids[-1] if r.ids else int(r.prompt[-1]), len(r.ids), r.seed, settings.index(setting))
            for r, setting in zip(requests, own)
        ]
        tokens, generated, keys, which = torch.tensor(state, device=self.weights.ranks.device).T
        drawn: list[torch.Tensor] = []
        for step in range(steps):
            logits = decoder.logits(tokens, step)
            for number, (temperature, truncation) in enumerate(settings):  # nearly always one
                parts = sample_tokens(logits, temperature, keys, generated + step, truncation)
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
        request.ended = token in self.detokenizer.stop_ids
        if self.cfg.stop and not request.ended:
            # A token is at least a byte, so a stop string lies within this many of the last tokens.
            reach = 1 + max(len(stop.encode()) for stop in self.cfg.stop)
            tail = self.detokenizer.decode(request.ids[-reach:])
            request.ended = any(stop in tail for stop in self.cfg.stop)

    def _budget(self) -> float:
        device = self.weights.ranks.device
        if self.cfg.cache_gib or device.type == "cpu":
            return (self.cfg.cache_gib or 2) * 2**30
        return free_gpu_memory(device) / 2
