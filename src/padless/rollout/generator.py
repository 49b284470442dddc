"""Schedules rows through a decoder until each has ended."""

from collections import deque
from dataclasses import dataclass
from typing import Protocol

import torch

from padless.batch import Completion, Example
from padless.config import RolloutConfig
from padless.errors import Diverged
from padless.machine import free_gpu_memory
from padless.model.scorers import Policy
from padless.model.weights import Weights
from padless.rollout.local.choice import DecoderChoice
from padless.rollout.local.decoder import Decoder, Row, close_gaps
from padless.rollout.local.sampling import draw, row_key
from padless.rollout.rollout import Rollout, Sample


class Vocabulary(Protocol):
    @property
    def stop_ids(self) -> frozenset[int]: ...

    def decode(self, ids: list[int]) -> str: ...


@dataclass
class Generator:
    weights: Weights[Policy]
    decoder: DecoderChoice
    vocabulary: Vocabulary
    cfg: RolloutConfig

    def generate(
        self,
        examples: list[Example],
        key: tuple[int, ...],
        samples: int | None = None,
        temperature: float | None = None,
    ) -> Rollout:
        """Each rank decodes its share of the prompts, and every rank gets the whole rollout.

        A completion depends on `key`, its example's index and its sample number, and on nothing else.
        """
        ranks, samples = self.weights.ranks, samples or self.cfg.group_size
        temperature = self.cfg.temperature if temperature is None else temperature
        groups = [
            [
                Row(example.sequences[0].tokens, group, sample, row_key(*key, example.index, sample))
                for sample in range(samples)
            ]
            for group, example in enumerate(ranks.share(examples))
        ]
        ranks.stop_if_asked()
        failure = None
        with self.weights.whole() as policy, torch.inference_mode():
            try:
                if work := [row for rows in groups for row in rows]:
                    # Nothing else holds the decoder, so its cache is freed before the update.
                    self._decode(
                        self.decoder.make(policy, work, self.cfg.max_new_tokens, self._budget()),
                        work,
                        temperature,
                    )
            except (Diverged, torch.OutOfMemoryError) as error:
                failure = type(error)(str(error))  # without the traceback, which holds the cache
        ranks.stop_if_asked()
        if failures := list(filter(None, ranks.gather(failure))):
            raise failures[0]  # on all ranks, so that they can save the steps before it
        finished = ranks.join(
            [[(row.ids, row.logprobs, row.entropy, row.ended) for row in rows] for rows in groups]
        )
        return Rollout(
            [
                [
                    Sample(Completion(example, self._text(ids), ids, not ended), logprobs, entropy)
                    for ids, logprobs, entropy, ended in rows
                ]
                for example, rows in zip(examples, finished, strict=True)
            ]
        )

    def _decode(self, decoder: Decoder, work: list[Row], temperature: float) -> None:
        ranks, limit, waiting = self.weights.ranks, self.cfg.max_new_tokens, deque(work)
        while (waiting or decoder.rows) and not ranks.wants_to_stop():
            decoder.admit(waiting)
            rows = decoder.rows
            state = [(row.ids[-1] if row.ids else int(row.prompt[-1]), len(row.ids), row.key) for row in rows]
            tokens, ages, keys = torch.tensor(state, device=ranks.device).T
            oldest = max(len(row.ids) for row in rows)

            drawn = []  # stays on the device for a whole burst
            for later in range(min(decoder.burst, limit - oldest)):
                logits = decoder.logits(tokens, ages + later, oldest + later)
                tokens, logprobs, entropies = draw(logits, temperature, keys, ages + later)
                drawn.append(torch.stack([tokens.double(), logprobs.double(), entropies.double()], dim=1))
            results = torch.stack(drawn, dim=1).cpu()  # [n, burst, 3]
            if results.isnan().any():
                raise Diverged("The model's logits are not finite.")

            for row, steps in zip(rows, results.tolist()):
                self._extend(row, steps)
            going = [not row.ended and len(row.ids) < limit for row in rows]
            if not all(going):
                decoder.keep(close_gaps(going))

    def _extend(self, row: Row, steps: list[list[float]]) -> None:
        # A token is at least a byte, so a stop string lies within this many of the last tokens.
        reach = 1 + max((len(stop.encode()) for stop in self.cfg.stop), default=0)
        for token, logprob, entropy in steps:
            row.ids.append(int(token))
            row.logprobs.append(logprob)
            row.entropy += entropy
            tail = self.vocabulary.decode(row.ids[-reach:]) if self.cfg.stop else ""
            if row.ids[-1] in self.vocabulary.stop_ids or any(stop in tail for stop in self.cfg.stop):
                row.ended = True
                return

    def _text(self, ids: list[int]) -> str:
        text = self.vocabulary.decode(ids[:-1] if ids[-1] in self.vocabulary.stop_ids else ids)
        return text[: min((text.index(stop) for stop in self.cfg.stop if stop in text), default=len(text))]

    def _budget(self) -> float:
        device = self.weights.ranks.device
        if self.cfg.cache_gib or device.type == "cpu":
            return (self.cfg.cache_gib or 2) * 2**30
        return free_gpu_memory(device) / 2
