"""The local engine, which samples tokens from the model's logits and applies the stop conditions.

A sampled token depends only on its request's seed, its position and its logits, and never on the rest of the
batch.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from padless.config import RolloutConfig
from padless.engines.interface import NO_FILTER, Detokenizer, Request, SamplingFilter, Workload
from padless.engines.local.decoder import Decoder
from padless.engines.local.fast_decoder import FastDecoder
from padless.engines.local.select_decoder import DecoderChoice
from padless.errors import Diverged
from padless.model.fsdp import ParallelModel
from padless.model.heads import Policy
from padless.parallel.device import free_gpu_memory

CPU_CACHE_GIB = 2  # without `rollout.cache_gib`. On a GPU the cache gets half of the free memory
SAFE_SHARE = 0.8  # of the GPU's memory: later updates may be larger than those so far, and fragment it
CHUNK_SIZE = 256  # sampling a vocabulary chunk first, and then a token in it, needs far less noise


class DecoderCache:
    """Keeps a `FastDecoder`, with its CUDA graphs and KV cache, from one generation batch to the next.

    It is kept only if it fits in GPU memory on top of the peak that training needs. That peak is unknown
    until an optimizer step has run, so nothing is kept before the first one.
    """

    def __init__(self) -> None:
        self._decoder: FastDecoder | None = None
        self._built_for: object = None
        self._peak_bytes = 0
        self._first_refresh_count: int | None = None

    def take(self, policy: Policy, workload: Workload, settings: object) -> FastDecoder | None:
        """Return the last generation batch's `FastDecoder` if it is large enough and has the same settings.

        Otherwise free it and return None.
        """
        decoder, self._decoder = self._decoder, None
        weight = policy.model.get_input_embeddings().weight
        if not weight.is_cuda:
            return None
        # A CUDA graph records the weights' addresses, so it is invalid once they move.
        built_for = settings, [tensor.data_ptr() for tensor in (*policy.parameters(), *policy.buffers())]
        fits = decoder and all(needed <= given for needed, given in zip(workload, decoder.workload))
        if fits and built_for == self._built_for:
            return decoder
        self._built_for, self._peak_bytes = built_for, torch.cuda.max_memory_allocated(weight.device)
        return None

    def offer(self, decoder: Decoder | None, refresh_count: int) -> None:
        """Keep a `FastDecoder` for the next generation batch, if it fits in GPU memory beside training.

        `refresh_count` is how often the engine has been told of new weights. It shows whether an optimizer
        step has run yet, before which training's peak memory is unknown.
        """
        if not (isinstance(decoder, FastDecoder) and decoder.graphs):
            return
        if self._first_refresh_count is None:
            self._first_refresh_count = refresh_count
        device = decoder.kv_cache.device
        if device.type != "cuda" or refresh_count == self._first_refresh_count:
            return
        usable = free_gpu_memory(device) + torch.cuda.memory_allocated(device)  # without other processes'
        expected = self._peak_bytes + decoder.nbytes + decoder.graphs.nbytes
        if max(expected, torch.cuda.max_memory_allocated(device)) <= SAFE_SHARE * usable:
            decoder.reset()
            self._decoder = decoder


@dataclass
class _Session:
    """The engine's state while it generates one batch of episodes."""

    policy: Policy
    workload: Workload
    decoder: Decoder | None = None
    waiting: deque[Request] = field(default_factory=deque)
    num_unfinished: int = 0


@dataclass
class LocalEngine:
    """The `Engine` that samples in the training process, directly from the weights that are being trained."""

    weights: ParallelModel[Policy]
    decoder: DecoderChoice
    detokenizer: Detokenizer
    cfg: RolloutConfig
    _session: _Session | None = field(default=None, init=False)
    _decoder_cache: DecoderCache = field(default_factory=DecoderCache, init=False)

    @contextmanager
    def session(self, workload: Workload) -> Iterator[None]:
        with self.weights.unsharded() as policy:
            self._session = session = _Session(policy, workload)
            try:
                yield
                # Under FSDP the unsharded weights are about to be freed, which invalidates the CUDA graphs.
                if not session.num_unfinished and not self.weights.sharded:
                    self._decoder_cache.offer(session.decoder, self.weights.refresh_count)
            finally:
                self._session = session.decoder = None

    def add_request(self, request: Request) -> None:
        if not self._session:
            raise RuntimeError("Add requests inside `with engine.session(workload)`.")
        prompt_length, max_length = len(request.prompt), self._session.workload.max_length
        if not (prompt_length > 0 and 0 < request.max_new_tokens <= max_length - prompt_length):
            raise ValueError(
                f"Cannot generate {request.max_new_tokens} tokens after a prompt of {prompt_length} tokens. "
                f"Both numbers must be positive, and the session's workload allows at most {max_length} in "
                "all."
            )
        self._session.waiting.append(request)
        self._session.num_unfinished += 1

    @property
    def has_unfinished_requests(self) -> bool:
        return bool(self._session and self._session.num_unfinished)

    @torch.inference_mode()
    def step(self) -> list[Request]:
        session = self._session
        if not session or not session.num_unfinished:
            return []
        if not session.decoder:  # built here, where the caller handles running out of memory
            policy, workload = session.policy, session.workload
            cached = self._decoder_cache.take(policy, workload, (self.decoder, self.cfg.cache_gib))
            session.decoder = cached or self.decoder.make(policy, workload, self._cache_bytes())
        requests, steps = session.decoder.schedule(session.waiting, self.detokenizer.stop_ids)
        for request, sampled in zip(requests, self._decode_burst(session.decoder, requests, steps)):
            for token, logprob, entropy in sampled:
                if not request.ended:
                    self._append(request, int(token), logprob, entropy)
        finished = [r for r in requests if r.ended or len(r.ids) == r.max_new_tokens]
        session.decoder.update(finished)
        session.num_unfinished -= len(finished)
        return finished

    def _decode_burst(self, decoder: Decoder, requests: list[Request], steps: int) -> list[list[list[float]]]:
        """Decode `steps` tokens for each request, with no GPU-to-host sync between them.

        Returns `[rows, steps, 3]`: each token, its log-prob and the entropy of its distribution.
        """
        row_settings = [(request.temperature, request.sampling_filter) for request in requests]
        settings = list(set(row_settings))  # nearly always one
        rows = [
            (r.ids[-1] if r.ids else int(r.prompt[-1]), len(r.ids), r.seed, settings.index(setting))
            for r, setting in zip(requests, row_settings)
        ]
        tokens, num_generated, seeds, setting_ids = torch.tensor(rows, device=self.weights.ranks.device).T
        sampled: list[torch.Tensor] = []
        for step in range(steps):
            logits = decoder.logits(tokens, step)
            for number, (temperature, sampling_filter) in enumerate(settings):
                parts = sample_tokens(logits, temperature, seeds, num_generated + step, sampling_filter)
                result = torch.stack([part.double() for part in parts], dim=1)
                if number > 0:
                    result = result.where(setting_ids[:, None] == number, sampled.pop())
                sampled.append(result)
            tokens = sampled[-1][:, 0].long()
        results = torch.stack(sampled, dim=1).cpu()
        if results.isnan().any():
            raise Diverged("The model's logits are not finite.")
        return results.tolist()

    def _append(self, request: Request, token: int, logprob: float, entropy: float) -> None:
        """Add a sampled token to a request, and end the request at a stop token or a stop string."""
        request.ids.append(token)
        request.logprobs.append(logprob)
        request.entropy += entropy
        request.ended = token in self.detokenizer.stop_ids
        if self.cfg.stop and not request.ended:
            # A token is at least a byte, so a stop string lies within this many of the last tokens.
            reach = 1 + max(len(stop.encode()) for stop in self.cfg.stop)
            tail = self.detokenizer.decode(request.ids[-reach:])
            request.ended = any(stop in tail for stop in self.cfg.stop)

    def _cache_bytes(self) -> float:
        device = self.weights.ranks.device
        if self.cfg.cache_gib or device.type == "cpu":
            return (self.cfg.cache_gib or CPU_CACHE_GIB) * 2**30
        return free_gpu_memory(device) / 2


def sample_tokens(
    logits: Tensor,
    temperature: float,
    seeds: Tensor,
    positions: Tensor,
    sampling_filter: SamplingFilter = NO_FILTER,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sample a token for each row of `[n, vocabulary]` logits, with the Gumbel-max trick.

    `seeds` and `positions` are `[n]`. Returns the tokens, their log-probs and the entropies, `[n]` each.
    """
    scaled = logits / temperature if temperature not in (0, 1) else logits
    logprobs = apply_top_k_top_p(scaled, sampling_filter).log_softmax(-1)
    probabilities = logprobs.exp()
    entropies = -(probabilities * logprobs).nansum(-1)
    if temperature == 0:
        tokens = logits.argmax(-1)
    else:
        rows = torch.arange(len(logits), device=logits.device)
        if padding := -logits.shape[1] % CHUNK_SIZE:
            probabilities = F.pad(probabilities, (0, padding))
        chunks = probabilities.view(len(logits), -1, CHUNK_SIZE)
        noise = _gumbel_noise(seeds, positions, CHUNK_SIZE + chunks.shape[1])
        chunk = (chunks.sum(-1).log() + noise[:, CHUNK_SIZE:]).argmax(-1)
        tokens = chunk * CHUNK_SIZE + (chunks[rows, chunk].log() + noise[:, :CHUNK_SIZE]).argmax(-1)
    return tokens, logprobs.gather(-1, tokens[:, None])[:, 0], entropies


def apply_top_k_top_p(logits: Tensor, sampling_filter: SamplingFilter) -> Tensor:
    """Set the `[n, vocabulary]` logits outside the top-k and top-p to -inf, without a GPU sync."""
    top_k, top_p = sampling_filter
    if 0 < top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    if top_p < 1:
        descending, order = logits.softmax(-1).sort(descending=True, stable=True)
        beyond = descending.cumsum(-1) - descending >= top_p
        logits = logits.masked_fill(torch.zeros_like(beyond).scatter(1, order, beyond), -torch.inf)
    return logits


def _gumbel_noise(seeds: Tensor, positions: Tensor, count: int) -> Tensor:
    """Return `[n, count]` Gumbel noise that depends only on each request's seed and position (SplitMix64)."""
    counters = positions[:, None] * count + torch.arange(1, count + 1, device=seeds.device)
    bits = seeds[:, None] + counters * _signed(0x9E3779B97F4A7C15)
    bits = (bits ^ _logical_shift_right(bits, 30)) * _signed(0xBF58476D1CE4E5B9)
    bits = (bits ^ _logical_shift_right(bits, 27)) * _signed(0x94D049BB133111EB)
    uniform = (_logical_shift_right(bits ^ _logical_shift_right(bits, 31), 12).double() + 0.5) / 2**52
    return -(-uniform.log()).log()


def _signed(constant: int) -> int:
    """Return the int64 with the same bits as an unsigned constant of 2**63 or more."""
    return constant - 2**64


def _logical_shift_right(bits: Tensor, by: int) -> Tensor:
    return (bits >> by) & ((1 << (64 - by)) - 1)  # torch's own shift repeats the sign bit
