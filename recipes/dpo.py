"""Direct preference optimisation (Rafailov et al. 2023, arXiv 2305.18290).

    h    = log p(chosen) / p_ref(chosen) - log p(rejected) / p_ref(rejected)
    loss = mean over pairs of -log sigmoid(beta h)         loss=sigmoid, with optional label smoothing
           mean over pairs of (h - 1 / (2 beta))^2         loss=ipo (Azar et al. 2023, arXiv 2310.12036)

Log-probs are summed over a reply's tokens, in IPO too. The reference is the initial model. It scores each
pair only once, and its scores are cached.

    python recipes/dpo.py data=file data.path=pairs.jsonl loss.beta=0.1
"""

from dataclasses import dataclass, field
from functools import partial

from padless.batch import Batch, Example
from padless.config import DPOLossConfig, RunConfig
from padless.losses import Mean, dpo_loss, pair_weights
from padless.run import Run, recipe


@dataclass
class Config(RunConfig):
    loss: DPOLossConfig = field(default_factory=DPOLossConfig)


@recipe(Config, config="dpo", reads="pairs")
def main(cfg: Config, run: Run) -> None:
    policy = run.policy
    reference = run.remembered("reference", run.models.reference())
    objective = partial(dpo_loss, cfg=cfg.loss)

    def evaluate(examples: list[Example]) -> dict[str, Mean]:
        batch = Batch.of_examples(examples, paired=True)
        loss = objective(
            policy.score(batch),
            weights=pair_weights(len(batch)),
            mask=batch.loss_mask,
            reference=reference(examples),
        )
        return {"loss": Mean(loss.total * len(examples), len(examples))} | loss.metrics

    for step in run.steps(evaluate):
        batch = Batch.of_examples(step.examples, paired=True)  # rows alternate: chosen, rejected
        reference_logprobs = reference(step.examples)  # [N]

        for rows in step.updates(batch):
            update = policy.update(
                batch.select(rows),
                objective,
                weights=pair_weights(len(rows)),
                mask=batch.loss_mask[rows],
                reference=reference_logprobs[rows],
            )
            step.log_update(update)


if __name__ == "__main__":
    main()
