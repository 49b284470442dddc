"""What the engine asks of a decoder."""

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
from padless.kernels.attention import set_attn_implementation
from padless.layout.inputs import Layout
from padless.model.heads import Policy


class Decoder(Protocol):
    """It decodes in bursts: `schedule`, then `logits` for each step, then `record`."""

    def schedule(self, waiting: deque[Request], stop_ids: frozenset[int]) -> tuple[list[Request], int]:
        """Takes requests from `waiting`, and may put some back. Returns the rows, and the number of steps.

        Once a row has drawn one of `stop_ids`, its logits need only be finite.
        """
        ...

    def logits(self, tokens: Tensor, step: int) -> Tensor:
        """Each row's latest token, `[rows]`, to fp32 `[rows, vocabulary]`."""
        ...

    def record(self, finished: list[Request]) -> None:
        """Every row's request has its new tokens now."""


# MERGED: The decoder for models that the fast one cannot serve: stock attention and the model's own cache.

MAX_ROWS = 64


class PlainDecoder:
    """Decodes a wave of requests to its end while others wait. Without `padded`, a wave has one prompt."""

    def __init__(self, policy: Policy, cached: bool, padded: bool) -> None:
        self.policy, self._rows = policy, list[Request]()
        self._cached, self._padded = cached, padded
        self._device = policy.model.get_input_embeddings().weight.device
        slices = "logits_to_keep" in inspect.signature(policy.model.forward).parameters
        self._last_only = {"logits_to_keep": 1} if slices else {}
        self._cache: dict[str, Any] = {}
        self._ids = self._mask = torch.empty(0)  # [n, width]

    def schedule(self, waiting: deque[Request], stop_ids: frozenset[int]) -> tuple[list[Request], int]:
        if not self._rows:
            prompt = waiting[0].prompt
            while waiting and len(self._rows) < MAX_ROWS:
                if not (self._padded or np.array_equal(waiting[0].prompt, prompt)):
                    break
                self._rows.append(waiting.popleft())
        return self._rows, 1

    def record(self, finished: list[Request]) -> None:
        places = [place for place, request in enumerate(self._rows) if request not in finished]
        self._rows = [self._rows[place] for place in places]
        if places and finished:
            self._select(torch.tensor(places, device=self._device))

    def logits(self, tokens: Tensor, step: int) -> Tensor:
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
        prompt_of = torch.tensor([list(prompts).index(key) for key in keys], device=self._device)
        self._select(prompt_of)
        return logits[prompt_of]

    def _forward(self, new: int) -> Tensor:
        set_attn_implementation(self.policy.model, self.policy.default_attention)
        positions = (self._mask.cumsum(-1) - 1).clamp(min=0)
        output = self.policy.model(
            input_ids=self._ids[:, -new:],
            position_ids=positions[:, -new:],
            attention_mask=self._mask if self._padded else None,
            use_cache=self._cached,
            **self._cache,
            **self._last_only,
        )
        # The cache goes back in under the name that it came out with, which differs between models.
        self._cache = {name: value for name, value in output.items() if isinstance(value, transformers.Cache)}
        return output.logits[:, -1].float()

    def _select(self, places: Tensor) -> None:
        self._ids, self._mask = self._ids[places], self._mask[places]
        for cache in self._cache.values():
            cache.reorder_cache(places)
