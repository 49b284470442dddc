"""The local engine, which queues requests for a `Decoder` and applies their stop conditions."""

import gc
import logging
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from padless.config import RolloutConfig
from padless.engines.interface import Detokenizer, Request, Workload
from padless.engines.local.decoder import Decoder
from padless.engines.local.decoder_cache import DecoderCache
from padless.engines.local.select_decoder import DecoderChoice
from padless.errors import Diverged
from padless.layout.inputs import upload
from padless.model.fsdp import ParallelModel
from padless.model.heads import Policy


@dataclass
class _Session:
    """The engine's state while it generates one batch of episodes."""

    policy: Policy
    workload: Workload
    has_decoder: bool = False
    waiting: deque[Request] = field(default_factory=deque)
    unfinished: dict[Request, None] = field(default_factory=dict)  # waiting or running, oldest first


@dataclass
class LocalEngine:
    """The `Engine` that samples in the training process, directly from the weights that are being trained."""

    weights: ParallelModel[Policy]
    decoder: DecoderChoice
    detokenizer: Detokenizer
    cfg: RolloutConfig
    _session: _Session | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self._decoders = DecoderCache(self.weights)

    @contextmanager
    def session(self, workload: Workload) -> Iterator[None]:
        with self._decoders.rollout() as policy:
            self._session = _Session(policy, workload)
            try:
                yield
            finally:
                self._session = None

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
        self._session.unfinished[request] = None

    @property
    def has_unfinished_requests(self) -> bool:
        return bool(self._session and self._session.unfinished)

    @torch.no_grad()  # not inference mode, in which the blocks that training compiled would compile again
    def step(self) -> list[Request]:
        session = self._session
        if not session or not session.unfinished:
            return []
        try:
            return self._run_burst(session)
        except torch.OutOfMemoryError:
            if self.cfg.cache_gib or not self._decoders.shrink():
                raise
        logging.getLogger(__name__).warning("Out of GPU memory. Generation goes on with a smaller KV cache.")
        gc.collect()  # the error's traceback holds the KV cache
        self._decoders.free()
        session.has_decoder, session.waiting = False, deque(session.unfinished)  # they keep their tokens
        return []

    def _run_burst(self, session: _Session) -> list[Request]:
        """Decode a few tokens for as many requests as fit, and return the requests that finish."""
        if not session.has_decoder:  # built here, where running out of memory is handled
            self._decoders.prepare(self.decoder, session.policy, session.workload, self.cfg.cache_gib)
            session.has_decoder = True
        decoder = self._decoders.decoder
        assert decoder
        requests, steps = decoder.schedule(session.waiting, self.detokenizer.stop_ids)
        for request, sampled in zip(requests, self._decode_burst(decoder, requests, steps)):
            for token, logprob, entropy in sampled:
                if not request.ended:
                    self._append(request, int(token), logprob, entropy)
        finished = [r for r in requests if r.ended or len(r.ids) == r.max_new_tokens]
        decoder.update(finished)
        for request in finished:
            del session.unfinished[request]
        return finished

    def _decode_burst(self, decoder: Decoder, requests: list[Request], steps: int) -> list[list[list[float]]]:
        """Decode `steps` tokens for each request, with no GPU-to-host sync between them.

        Returns `[rows, steps, 3]`: each token, its log-prob and the entropy of its distribution.
        """
        tokens = upload([request.last_token for request in requests], self.weights.ranks.device)
        sampled = [decoder.step(tokens, 0)]
        for step in range(1, steps):
            sampled.append(decoder.step(sampled[-1][:, 0].long(), step))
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
        if (self.cfg.stop or request.stop) and not request.ended:
            stops = *self.cfg.stop, *request.stop
            # A token is at least a byte, so a stop string lies within this many of the last tokens.
            reach = 1 + max(len(stop.encode()) for stop in stops)
            tail = self.detokenizer.decode(request.ids[-reach:])
            request.ended = any(stop in tail for stop in stops)
