"""A frozen model's scores, computed once for each example."""

import hashlib
from dataclasses import dataclass

import torch
from torch import Tensor

from padless.batch import Batch, Example
from padless.learner import Learner


@dataclass(frozen=True)
class CachedScores:
    model: Learner
    totals: dict[str, list[float]]  # checkpoints keep it, so that a resume is exact

    def __call__(self, examples: list[Example]) -> Tensor:
        """`[N]`: the summed log-prob of each sequence's supervised tokens."""
        keys = [_digest(example) for example in examples]
        if new := {key: example for key, example in zip(keys, examples) if key not in self.totals}:
            batch = Batch.of_examples(new.values(), paired=all(len(e.sequences) == 2 for e in new.values()))
            totals = iter(self.model.score(batch).where(batch.loss_mask, 0).sum(-1).tolist())
            self.totals.update({key: [next(totals) for _ in each.sequences] for key, each in new.items()})
        return torch.tensor([total for key in keys for total in self.totals[key]])


def _digest(example: Example) -> str:
    """By content, because a resume may bring other held-out data under the same indices."""
    parts = [
        (s.tokens.tolist(), s.prompt_length, None if s.loss_mask is None else s.loss_mask.tolist())
        for s in example.sequences
    ]
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest()
