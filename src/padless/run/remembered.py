"""A frozen model's scores, computed once for each example."""

from dataclasses import dataclass

import torch
from torch import Tensor

from padless.batch import Batch, Example
from padless.learner import Learner


@dataclass(frozen=True)
class Remembered:
    model: Learner
    totals: dict[str, list[float]]  # by example index; checkpoints keep it, so that a resume is exact

    def __call__(self, examples: list[Example]) -> Tensor:
        """`[N]`: the summed log-prob of each sequence's supervised tokens."""
        if new := [example for example in examples if str(example.index) not in self.totals]:
            batch = Batch.of_examples(new, paired=all(len(example.sequences) == 2 for example in new))
            totals = iter(self.model.score(batch).where(batch.loss_mask, 0).sum(-1).tolist())
            self.totals.update(
                {str(example.index): [next(totals) for _ in example.sequences] for example in new}
            )
        return torch.tensor([total for example in examples for total in self.totals[str(example.index)]])
