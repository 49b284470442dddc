"""Kahneman-Tversky optimisation (Ethayarajh et al. 2024, arXiv 2402.01306), on replies labelled good or bad.

    r    = log p(completion) / p_ref(completion)
    z    = max(0, the mean of r over mismatched prompt-completion pairs), a KL estimate with no gradient
    loss = mean over rows of   desirable_weight   (1 - sigmoid(beta (r - z)))   where the label is true
                               undesirable_weight (1 - sigmoid(beta (z - r)))   where it is false

Unlike in the paper, z is estimated over the entire update and not per microbatch, so it does not depend on
the layout. z is 0 in an update with only one prompt. A row with `chosen` and `rejected` gives one desirable
and one undesirable reply.

    python recipes/kto.py data=file data.path=labelled.jsonl loss.beta=0.1
"""

from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from padless.batch import Batch, Example
from padless.config import KTOLossConfig, RunConfig
from padless.learner import Learner
from padless.losses import Mean, kto_loss, mismatched
from padless.run import Run, recipe


@dataclass
class Config(RunConfig):
    loss: KTOLossConfig = field(default_factory=KTOLossConfig)


def labels_of(examples: list[Example]) -> Tensor:  # [N]
    return torch.tensor([label for example in examples for label in example.row["labels"]])


def totals(model: Learner, batch: Batch) -> Tensor:  # [N] each reply's summed log-prob
    return model.score(batch).where(batch.loss_mask, 0).sum(-1)


@recipe(Config, config="kto", reads="labelled")
def main(cfg: Config, run: Run) -> None:
    policy, reference = run.policy, run.models.reference()

    def compare(batch: Batch) -> tuple[Tensor, float]:
        """Return the reference's log-prob of each reply, `[N]`, and the KL estimate z."""
        others = [[sequence] for sequence in mismatched(batch, run.job.max_length)]
        # One batch holds matched and mismatched rows, so that the reference computes each prompt once.
        both = Batch.of([[sequence] for sequence in batch.sequences] + others)
        of_own, of_others = totals(reference, both).split([len(batch), len(others)])
        kl = float((totals(policy, Batch.of(others)) - of_others).mean()) if others else 0.0
        return of_own, max(0.0, kl)

    def evaluate(examples: list[Example]) -> dict[str, Mean]:
        batch = Batch.of_examples(examples)
        reference_logprobs, kl = compare(batch)
        loss = kto_loss(
            policy.score(batch),
            cfg.loss,
            baseline=kl,
            weights=torch.ones(len(batch)),
            mask=batch.loss_mask,
            desirable=labels_of(examples),
            reference=reference_logprobs,
        )
        return {"loss": Mean(loss.total, len(batch)), "kl": Mean(kl * len(batch), len(batch))} | loss.metrics

    for step in run.steps(evaluate):
        batch, labels = Batch.of_examples(step.examples), labels_of(step.examples)

        for rows in step.updates(batch):
            minibatch = batch.select(rows)
            reference_logprobs, kl = compare(minibatch)
            update = policy.update(
                minibatch,
                partial(kto_loss, cfg=cfg.loss, baseline=kl),
                weights=torch.full((len(rows),), 1 / len(rows)),
                mask=minibatch.loss_mask,
                desirable=labels[rows],
                reference=reference_logprobs,
            )
            step.log_update(update)
            step.log({"train/kl": kl})


if __name__ == "__main__":
    main()
