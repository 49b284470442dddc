"""SFT that also logs what the fullest rank holds of the weights and the optimizer. `ranks.py` runs it."""

from padless.batch import Batch
from padless.config import RunConfig
from padless.losses import sft_loss, token_weights
from padless.parallel.fsdp import local_shard
from padless.run import Run, recipe


@recipe(RunConfig, config="sft", reads="replies")
def main(cfg: RunConfig, run: Run) -> None:
    for step in run.steps():
        batch = Batch.of_examples(step.examples)
        step.log_update(run.policy.update(batch, sft_loss, weights=token_weights(batch.loss_mask)))
        held = sum(local_shard(tensor).untyped_storage().nbytes() for tensor in run.models.tensors().values())
        step.log({"held_gib": max(run.ranks.gather(held)) / 2**30})


if __name__ == "__main__":
    main()
