"""The engine that samples from the weights being trained, in the same process."""

from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

import torch

from padless.config import RolloutConfig
from padless.errors import Diverged
from padless.machine import free_gpu_memory
from padless.model.scorers import Policy
from padless.model.weights import Weights
from padless.rollout.engine import Load, Request
from padless.rollout.local.choice import DecoderChoice
from padless.rollout.local.decoder import Decoder, Row, close_gaps
from padless.rollout.local.sampling import draw


class Vocabulary(Protocol):
    @property
    def stop_ids(self) -> frozenset[int]: ...

    def decode(self, ids: list[int]) -> str: ...


@dataclass
class LocalEngine:
    weights: Weights[Policy]
    decoder: DecoderChoice
    vocabulary: Vocabulary
    cfg: RolloutConfig
    _policy: Policy | None = field(default=None, init=False)
    _active: Decoder | None = field(default=None, init=False)
    _submitted: list[Request] = field(default_factory=list, init=False)
    _waiting: deque[Row] = field(default_factory=deque, init=False)
    _requests: dict[Row, Request] = field(default_factory=dict, init=False)

    @contextmanager
    def serving(self, load: Load) -> Iterator[None]:
        with self.weights.whole() as self._policy:
            try:
                yield
            finally:
                self._policy = self._active = None
                self._submitted, self._waiting, self._requests = [], deque(), {}

    def submit(self, request: Request) -> None:
        self._submitted.append(request)

    @property
    def busy(self) -> bool:
        return bool(self._submitted or self._requests)

    @torch.inference_mode()
    def advance(self) -> list[Request]:
        if not self.busy:
            return []
        if not self._requests:
            self._start_wave()
        decoder = self._active
        assert decoder
        decoder.admit(self._waiting)
        rows = decoder.rows
        requests = [self._requests[row] for row in rows]
        state = [(row.ids[-1] if row.ids else int(row.prompt[-1]), len(row.ids), row.key) for row in rows]
        tokens, ages, keys = torch.tensor(state, device=self.weights.ranks.device).T
        oldest = max(len(row.ids) for row in rows)

        drawn = []  # stays on the device for a whole burst
        for later in range(min(decoder.burst, *(r.max_new_tokens - len(r.ids) for r in requests))):
            logits = decoder.logits(tokens, ages + later, oldest + later)
            tokens, logprobs, entropies = draw(logits, requests[0].temperature, keys, ages + later)
            drawn.append(torch.stack([tokens.double(), logprobs.double(), entropies.double()], dim=1))
        results = torch.stack(drawn, dim=1).cpu()  # [n, burst, 3]
        if results.isnan().any():
            raise Diverged("The model's logits are not finite.")

        for request, steps in zip(requests, results.tolist()):
            for token, logprob, entropy in steps:
                if not request.ended:
                    self._append(request, int(token), logprob, entropy)
        going = [not r.ended and len(r.ids) < r.max_new_tokens for r in requests]
        if not all(going):
            decoder.keep(close_gaps(going))
        return [self._requests.pop(row) for row, goes in zip(rows, going) if not goes]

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

    def _start_wave(self) -> None:
        temperature, groups, sizes = self._submitted[0].temperature, dict[bytes, int](), Counter[int]()
        wave = [request for request in self._submitted if request.temperature == temperature]
        self._submitted = [request for request in self._submitted if request.temperature != temperature]
        for request in wave:
            group = groups.setdefault(request.prompt.tobytes(), len(groups))
            self._requests[Row(request.prompt, group, sizes[group], request.key, request.ids)] = request
            sizes[group] += 1
        self._waiting, self._active = deque(sorted(self._requests, key=lambda row: row.group)), None
        limit = max(request.max_new_tokens for request in wave)
        self._active = self.decoder.make(self._policy, list(self._waiting), limit, self._budget())

    def _budget(self) -> float:
        device = self.weights.ranks.device
        if self.cfg.cache_gib or device.type == "cpu":
            return (self.cfg.cache_gib or 2) * 2**30
        return free_gpu_memory(device) / 2
