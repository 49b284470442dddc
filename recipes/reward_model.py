"""A Bradley-Terry reward model (as in Stiennon et al. 2020, arXiv 2009.01325).

    loss = mean over pairs of -log sigmoid(r(chosen) - r(rejected) - margin)
                              + center (r(chosen) + r(rejected))^2

r is a linear head on the last token of the entire dialogue, as the chat template renders it. `margin` is an
optional column (Touvron et al. 2023, arXiv 2307.09288), and `loss.center` is 0 unless you set it (Eisenstein
et al. 2023, arXiv 2312.09244). The prefix that a pair's two dialogues share is computed once.

    python recipes/reward_model.py data=file data.path=pairs.jsonl data.eval_fraction=0.05
    python recipes/grpo.py reward=model reward.name_or_path=<that run>/model
"""

from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from padless.batch import Batch, Example
from padless.config import RewardModelLossConfig, RunConfig
from padless.losses import Mean, bradley_terry_loss, pair_weights
from padless.run import Run, recipe


@dataclass
class Config(RunConfig):
    loss: RewardModelLossConfig = field(default_factory=RewardModelLossConfig)


def margins_of(examples: list[Example]) -> Tensor:
    """Return each row's margin, `[N]`. Both rows of a pair get the pair's margin."""
    return torch.tensor([example.row["margin"] for example in examples]).repeat_interleave(2)


@recipe(Config, config="reward_model", reads="pairs", trains="reward_model")
def main(cfg: Config, run: Run) -> None:
    model = run.policy  # its outputs are [N, 1]: one score per dialogue
    objective = partial(bradley_terry_loss, cfg=cfg.loss)

    def evaluate(examples: list[Example]) -> dict[str, Mean]:
        batch = Batch.of_examples(examples, paired=True)
        loss = objective(model.score(batch), weights=pair_weights(len(batch)), margins=margins_of(examples))
        return {"loss": Mean(loss.total * len(examples), len(examples))} | loss.metrics

    for step in run.steps(evaluate):
        batch = Batch.of_examples(step.examples, paired=True)  # rows alternate: chosen, rejected
        margins = margins_of(step.examples)

        for rows in step.updates(batch):
            update = model.update(
                batch.select(rows), objective, weights=pair_weights(len(rows)), margins=margins[rows]
            )
            step.log_update(update)


if __name__ == "__main__":
    main()
