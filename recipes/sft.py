"""Supervised fine-tuning.

    loss = - mean over the step's supervised tokens of log p(token | the tokens before it)

The mean is over the entire step, on all ranks, so the microbatch size never changes the gradient.

    python recipes/sft.py data=file data.path=rows.jsonl
"""

from dataclasses import dataclass

from padless.batch import Batch
from padless.config import RunConfig
from padless.losses import sft_loss, token_weights
from padless.run import Run, recipe


@dataclass
class Config(RunConfig):
    """The recipe's config. A field added here becomes a config key that the command line can set."""


@recipe(Config, config="sft", reads="replies")
def main(cfg: Config, run: Run) -> None:
    for step in run.steps():
        batch = Batch.of_examples(step.examples)

        for rows in step.updates(batch):
            mask = batch.loss_mask[rows]
            update = run.policy.update(
                batch.select(rows), sft_loss, skip=~mask.any(-1), weights=token_weights(mask)
            )
            step.log_update(update)


if __name__ == "__main__":
    main()
