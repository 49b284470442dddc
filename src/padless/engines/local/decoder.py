"""`Decoder`, the interface through which the local engine runs the model, and `PlainDecoder`.

`PlainDecoder` implements it with transformers' own attention and cache, so it works with any model.
"""

import inspect
from collections import deque
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from padless.batch import Batch, Sequence
from padless.engines.interface import Request
from padless.engines.local.images import PromptImages
from padless.engines.local.sampling import PLAIN_HEAD, Sampler
from padless.kernels.attention import set_attn_implementation
from padless.layout.inputs import Layout, upload
from padless.model.heads import Policy

MAX_ROWS = 64  # in a batch of the plain decoder
PADDED = "per_microbatch"  # the layout of its prompts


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
    prompt. Without `cached`, every step recomputes the sequences from their start. Prompts with images
    need `images`.
    """

    def __init__(
        self, policy: Policy, cached: bool, padded: bool, images: PromptImages | None = None
    ) -> None:
        self.policy, self._rows = policy, list[Request]()
        self._cached, self._padded, self._images = cached, padded, images
        layout = images.layout if images else Layout(PADDED)
        self._layout = replace(layout, name=PADDED, pad_id=0, pad_left=True)
        self._device = policy.model.get_input_embeddings().weight.device
        can_slice = "logits_to_keep" in inspect.signature(policy.model.forward).parameters
        self._last_only = {"logits_to_keep": 1} if can_slice else {}
        self._cache: dict[str, Any] = {}
        self._mask = torch.empty(0)  # [rows, width]
        self._positions = torch.empty(0)  # [rows, 1] the rotary position of the token that was fed last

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
            self._select(rows := torch.tensor(remaining, device=self._device))
            self._positions = self._positions[rows]

    def step(self, tokens: Tensor, step: int, with_logits: bool = False) -> Tensor:
        logits, (sampler, settings) = self._logits(tokens), Sampler.for_requests(self._rows)
        sampled = sampler(logits, PLAIN_HEAD, upload(settings, self._device))
        return torch.cat([sampled, logits], dim=1) if with_logits else sampled

    def _logits(self, tokens: Tensor) -> Tensor:
        if self._cached and self._rows[0].ids:
            self._mask, self._positions = F.pad(self._mask, (0, 1), value=1), self._positions + 1
            set_attn_implementation(self.policy.model, self.policy.default_attention)
            inputs = {"input_ids": tokens[:, None], "position_ids": self._positions}
            return self._forward(inputs | {"attention_mask": self._mask} | self._cache)

        rows = [np.append(request.prompt, np.array(request.ids, np.int64)) for request in self._rows]
        keys = [row.tobytes() for row in rows]
        distinct = {key: Sequence(row, len(row)) for key, row in zip(keys, rows)}
        logits = self._prefill(Batch.of([distinct.values()]))
        indices = torch.tensor([list(distinct).index(key) for key in keys], device=self._device)
        self._select(indices)
        offsets = [self._images.position_offset(request) if self._images else 0 for request in self._rows]
        self._positions = upload([[len(row) - 1 + n] for row, n in zip(rows, offsets)], self._device)
        return logits[indices]

    def _prefill(self, batch: Batch) -> Tensor:
        """Feed whole sequences in left-padded rows, as training does, and return the logits after them."""
        inputs = self._layout(batch)
        if inputs.image_ids is not None:
            assert self._images, "a prompt has images, but the decoder has nothing that encodes them"
            inputs = replace(inputs, image_features=self._images.features(inputs.image_ids))
        inputs = inputs.to(self._device)
        assert inputs.attention_mask is not None
        self._mask = inputs.attention_mask
        return self._forward(self.policy.model_kwargs(inputs))

    def _forward(self, kwargs: dict[str, Any]) -> Tensor:
        """Run the model, and return the fp32 `[rows, vocabulary]` logits after each row's last token."""
        if not self._padded and kwargs["attention_mask"] is self._mask:
            kwargs["attention_mask"] = None
        kwargs |= self._last_only | {"use_cache": self._cached}
        output = self.policy.run_model(self.policy.model, kwargs)
        # Models name their cache argument differently, so pass it back under the name that the output used.
        self._cache = {name: value for name, value in output.items() if isinstance(value, transformers.Cache)}
        return output.logits[:, -1].float()

    def _select(self, rows: Tensor) -> None:
        """Keep, reorder or repeat the batch's sequences, in the attention mask and in transformers' cache."""
        self._mask = self._mask[rows]
        for cache in self._cache.values():
            cache.reorder_cache(rows)
