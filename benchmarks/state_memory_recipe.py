"""An SFT recipe that also logs the most memory that any rank's weights and optimizer state take.

`ranks.py` runs it.
"""

from padless.batch import Batch
from padless.config import RunConfig
from padless.losses import sft_loss, token_weights
from padless.model.fsdp import local_shard
from padless.run import Run, recipe


@recipe(RunConfig, config="sft", reads="replies")
def main(cfg: RunConfig, run: Run) -> None:
    for step in run.steps():
        batch = Batch.of_examples(step.examples)
        step.log_update(run.policy.update(batch, sft_loss, weights=token_weights(batch.loss_mask)))
        shards = map(local_shard, run.models.tensors().values())
        state_bytes = sum(shard.untyped_storage().nbytes() for shard in shards)
        step.log({"state_gib": max(run.ranks.gather(state_bytes)) / 2**30})


if __name__ == "__main__":
    main()
