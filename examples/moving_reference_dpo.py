"""DPO with a reference that follows the policy: TR-DPO (arXiv 2404.09656).

The loss is a mean over pairs. With c and r the log p / p_ref of the chosen and the rejected reply:

    loss=sigmoid                       -log sigmoid(beta (c - r)), with optional label smoothing
    loss=robust     arXiv 2403.00409   the same, corrected to be unbiased under flipped labels
    loss=ipo        arXiv 2310.12036   (c - r - 1 / (2 beta))^2
    loss=hinge      arXiv 2305.10425   max(0, 1 - beta (c - r))
    loss=apo_zero   arXiv 2408.06266   sigmoid(-beta c) + sigmoid(beta r)
    loss=apo_down   arXiv 2408.06266   sigmoid(beta c) + sigmoid(-beta (c - r))

Log-probs are summed over a reply's tokens, in IPO too. The reference starts as the initial model, and
its scores are cached until it moves. Two losses have no reference, and c and r are mean log-probs:

    loss=simpo      arXiv 2405.14734   -log sigmoid(beta (c - r) - gamma)
    loss=orpo       arXiv 2403.07691   -beta log sigmoid(log odds(c) - log odds(r)) + SFT on the chosen reply

    python examples/moving_reference_dpo.py follow_every=5 follow_rate=1
"""

from dataclasses import dataclass, field
from functools import partial

from padless.batch import Batch, Example
from padless.config import DPOLossConfig, RunConfig
from padless.errors import UserError
from padless.losses import Mean, chosen_weights, dpo_loss, pair_weights
from padless.run import Run, recipe


@dataclass
class Config(RunConfig):
    loss: DPOLossConfig = field(default_factory=DPOLossConfig)
    follow_every: int = 1  # steps
    follow_rate: float = 0.05  # 1 copies the policy


@recipe(Config, config="dpo", reads="pairs")
def main(cfg: Config, run: Run) -> None:
    policy = run.policy
    if cfg.follow_every < 1 or not cfg.loss.has_reference:
        raise UserError("This recipe needs follow_every >= 1, and a loss that has a reference model.")
    moving = run.models.moving_reference()
    reference = run.remembered("reference", moving)
    objective = partial(dpo_loss, cfg=cfg.loss)

    def evaluate(examples: list[Example]) -> dict[str, Mean]:
        batch = Batch.of_examples(examples, paired=True)
        loss = objective(
            policy.score(batch),
            weights=pair_weights(len(batch)),
            mask=batch.loss_mask,
            reference=reference(examples) if reference else None,
            sft_weights=chosen_weights(batch.loss_mask),
        )
        return {"loss": Mean(loss.total * len(examples), len(examples))} | loss.metrics

    for step in run.steps(evaluate):
        batch = Batch.of_examples(step.examples, paired=True)  # rows alternate: chosen, rejected
        reference_logprobs = reference(step.examples) if reference else None  # [N]

        for rows in step.updates(batch):
            update = policy.update(
                batch.select(rows),
                objective,
                weights=pair_weights(len(rows)),
                mask=batch.loss_mask[rows],
                reference=None if reference_logprobs is None else reference_logprobs[rows],
                sft_weights=chosen_weights(batch.loss_mask[rows]) if cfg.loss.nll_weight else None,
            )
            step.log_update(update)
        if step.number % cfg.follow_every == 0:
            moving.follow(cfg.follow_rate)


if __name__ == "__main__":
    main()
