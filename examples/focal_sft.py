from dataclasses import dataclass
from functools import partial

from torch import Tensor

from padless.batch import Batch
from padless.config import RunConfig
from padless.losses import Loss, Mean, token_weights
from padless.run import Run, recipe


@dataclass
class Config(RunConfig):
    gamma: float = 2.0


def focal_loss(logprobs: Tensor, weights: Tensor, gamma: float) -> Loss:
    losses = -((1 - logprobs.exp()) ** gamma) * logprobs
    return Loss((weights * losses).sum(), {"probability": Mean.of(logprobs.exp(), weights > 0)})


@recipe(Config, config="sft", reads="replies")
def main(cfg: Config, run: Run) -> None:
    objective = partial(focal_loss, gamma=cfg.gamma)

    for step in run.steps():
        batch = Batch.of_examples(step.examples)

        for rows in step.updates(batch):
            weights = token_weights(batch.loss_mask[rows])
            step.log_update(run.policy.update(batch.select(rows), objective, weights=weights))


if __name__ == "__main__":
    main()
