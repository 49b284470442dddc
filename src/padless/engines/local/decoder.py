"""`Decoder`, the interface through which the local engine runs the model, and `PlainDecoder`.

`PlainDecoder` implements it with transformers' own attention and cache, so it works with any model.
"""

import inspect
from collections import deque
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from padless.batch import Batch, Sequence
from padless.engines.interface import Request
from padless.engines.local.sampling import PLAIN_HEAD, Sampler
from padless.kernels.attention import set_attn_implementation
from padless.layout.inputs import Layout, upload
from padless.model.heads import Policy

MAX_ROWS = 64  # in a batch of the plain decoder


class Decoder(Protocol):
    """Samples the next token for each of a changing batch of requests.

    It works in bursts: several decode steps in a row, with no GPU-to-host sync between them. For each burst,
    call `schedule`, then `step` for every step, then `update`.
    """

    def schedule(self, waiting: deque[Request], stop_ids: frozenset[int]) -> tuple[list[Request], int]:
        """Choose the requests to decode next. Return them in batch order, and how many steps to decode.

        Requests are taken from `waiting`, and preempted ones are put back. Once a request has sampled one of
        `stop_ids`, its later results are ignored, but must be finite.
        """
        ...

    def step(self, tokens: Tensor, step: int, with_logits: bool = False) -> Tensor:
        """Run step number `step` of the burst on each request's latest token, and sample the next one.

        Return float64 `[requests, 3]`: each token, its log-prob and the entropy of its distribution. The
        start-up checks pass `with_logits`, which appends the logits as further columns.
        """
        ...

    def update(self, finished: list[Request]) -> None:
        """Record the tokens sampled since `schedule`, and remove the `finished` requests from the batch."""


class PlainDecoder:
    """Decodes with transformers' own attention and cache, for models that `FastDecoder` cannot run.

    A batch is decoded to its end while other requests wait. Without `padded`, a batch has only one distinct
    prompt. Without `cached`, every step recomputes the sequences from their start.
    """

    def __init__(self, policy: Policy, cached: bool, padded: bool) -> None:
        self.policy, self._rows = policy, list[Request]()
        self._cached, self._padded = cached, padded
        self._device = policy.model.get_input_embeddings().weight.device
        can_slice = "logits_to_keep" in inspect.signature(policy.model.forward).parameters
        self._last_only = {"logits_to_keep": 1} if can_slice else {}
        self._cache: dict[str, Any] = {}
        self._ids = self._mask = torch.empty(0)  # [rows, width]

    def schedule(self, waiting: deque[Request], stop_ids: frozenset[int]) -> tuple[list[Request], int]:
        if not self._rows:
            prompt = waiting[0].prompt
            while waiting and len(self._rows) < MAX_ROWS:
                if not (self._padded or np.array_equal(waiting[0].prompt, prompt)):
                    break
                self._rows.append(waiting.popleft())
        return self._rows, 1

    def update(self, finished: list[Request]) -> None:
        remaining = [index for index, request in enumerate(self._rows) if request not in finished]
        self._rows = [self._rows[index] for index in remaining]
        if remaining and finished:
            self._select(torch.tensor(remaining, device=self._device))

    def step(self, tokens: Tensor, step: int, with_logits: bool = False) -> Tensor:
        logits, (sampler, settings) = self._logits(tokens), Sampler.for_requests(self._rows)
        sampled = sampler(logits, PLAIN_HEAD, upload(settings, self._device))
        return torch.cat([sampled, logits], dim=1) if with_logits else sampled

    def _logits(self, tokens: Tensor) -> Tensor:
        if self._rows[0].ids:
            self._ids = torch.cat([self._ids, tokens[:, None]], dim=1)
            self._mask = F.pad(self._mask, (0, 1), value=1)
            return self._forward(1 if self._cached else self._ids.shape[1])

        keys = [request.prompt.tobytes() for request in self._rows]
        prompts = {key: Sequence(r.prompt, len(r.prompt)) for key, r in zip(keys, self._rows)}
        inputs = Layout("per_microbatch")(Batch.of([prompts.values()])).to(self._device)
        assert inputs.attention_mask is not None
        self._ids, self._mask, self._cache = inputs.input_ids, inputs.attention_mask, {}
        logits = self._forward(self._ids.shape[1])
        prompt_indices = torch.tensor([list(prompts).index(key) for key in keys], device=self._device)
        self._select(prompt_indices)
        return logits[prompt_indices]

    def _forward(self, num_new: int) -> Tensor:
        """Feed the last `num_new` tokens, and return the fp32 `[rows, vocabulary]` logits after them."""
        set_attn_implementation(self.policy.model, self.policy.default_attention)
        positions = (self._mask.cumsum(-1) - 1).clamp(min=0)
        output = self.policy.model(
            input_ids=self._ids[:, -num_new:],
            position_ids=positions[:, -num_new:],
            attention_mask=self._mask if self._padded else None,
            use_cache=self._cached,
            **self._cache,
            **self._last_only,
        )
        # Models name their cache argument differently, so pass it back under the name that the output used.
        self._cache = {name: value for name, value in output.items() if isinstance(value, transformers.Cache)}
        return output.logits[:, -1].float()

    def _select(self, rows: Tensor) -> None:
        """Keep, reorder or repeat the batch's sequences, in the input tensors and in transformers' cache."""
        self._ids, self._mask = self._ids[rows], self._mask[rows]
        for cache in self._cache.values():
            cache.reorder_cache(rows)
