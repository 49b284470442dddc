"""Samples a group of completions for each prompt."""

from dataclasses import dataclass

import torch

from padless.batch import Completion, Example
from padless.config import RolloutConfig
from padless.errors import Diverged
from padless.parallel.ranks import Ranks
from padless.rollout.engine import Engine, Load, Request
from padless.rollout.local.engine import Vocabulary
from padless.rollout.local.sampling import row_key
from padless.rollout.rollout import Rollout, Sample


@dataclass
class Generator:
    engine: Engine
    ranks: Ranks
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
        ranks, samples, limit = self.ranks, samples or self.cfg.group_size, self.cfg.max_new_tokens
        temperature = self.cfg.temperature if temperature is None else temperature
        groups = [
            [
                Request(example.sequences[0].tokens, row_key(*key, example.index, sample), limit, temperature)
                for sample in range(samples)
            ]
            for example in ranks.share(examples)
        ]
        requests = [request for group in groups for request in group]
        ranks.stop_if_asked()
        failure = None
        with self.engine.serving(
            Load(len(requests), max((len(r.prompt) for r in requests), default=0) + limit)
        ):
            try:
                for request in requests:
                    self.engine.submit(request)
                while self.engine.busy and not ranks.wants_to_stop():
                    self.engine.advance()
            except (Diverged, torch.OutOfMemoryError) as error:
                failure = type(error)(str(error))  # without the traceback, which holds the cache
        ranks.stop_if_asked()
        if failures := list(filter(None, ranks.gather(failure))):
            raise failures[0]  # on all ranks, so that they can save the steps before it
        finished = ranks.join([[(r.ids, r.logprobs, r.entropy, r.ended) for r in group] for group in groups])
        return Rollout(
            [
                [
                    Sample(Completion(example, self._text(ids), ids, not ended), logprobs, entropy)
                    for ids, logprobs, entropy, ended in rows
                ]
                for example, rows in zip(examples, finished, strict=True)
            ]
        )

    def _text(self, ids: list[int]) -> str:
        text = self.vocabulary.decode(ids[:-1] if ids[-1] in self.vocabulary.stop_ids else ids)
        return text[: min((text.index(stop) for stop in self.cfg.stop if stop in text), default=len(text))]
