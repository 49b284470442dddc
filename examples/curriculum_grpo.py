"""GRPO with a curriculum: it prefers the prompts whose completions last got the most varied rewards.

    A    = (reward - the group's mean) / the group's std
    loss = reduce[ -min(r A, clip(r, 1 - low, 1 + high) A) + beta KL(policy, reference) ],  r = p / p_old

    loss=grpo      arXiv 2402.03300   one r per token; mean over each sequence, then over sequences
    loss=gspo      arXiv 2507.18071   one r per sequence, the geometric mean of its token ratios; no KL
    loss=dr_grpo   arXiv 2503.20783   no std; token sum / (sequences x max_new_tokens); no KL
    loss=dapo      arXiv 2503.14476   token mean; a higher upper clip; resampling; a length penalty; no KL
    loss=cispo     arXiv 2506.13585   -stop_gradient(min(p / p_sampler, cap)) A log p; token mean; no KL

Unlike in the papers, the reference model is never updated, and DAPO resamples a bounded number of times.
With an environment, a "sequence" above is an episode: the tokens that were sampled in all its turns.
loss.top_entropy_quantile zeroes A at low-entropy tokens, and loss.entropy_coef rewards the others' entropy.

    python examples/curriculum_grpo.py loss=dapo
"""

from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from padless.config import GRPOLossConfig, RunConfig
from padless.errors import UserError
from padless.losses import group_advantages, overlong_penalty, policy_loss, token_weights, turn_advantages
from padless.rollout import Rollout, resample
from padless.run import Run, Step, recipe


@dataclass
class Config(RunConfig):
    loss: GRPOLossConfig = field(default_factory=GRPOLossConfig)

    def check(self) -> None:
        super().check()
        if self.rollout.group_size < 2 and not self.eval_only:
            raise UserError("rollout.group_size must be at least 2: a sample is judged against its group.")


def token_advantages(rollout: Rollout, rewards: Tensor, cfg: GRPOLossConfig) -> Tensor:
    """Compare each episode with its group: as a whole, `[N, 1]`, or turn by turn, `[N, R]`."""
    if cfg.turn_discount is None:
        return group_advantages(rewards, cfg.scale_by_std)[:, None]
    by_turn = turn_advantages(rollout.split_by_turn(rewards), cfg.turn_discount, cfg.scale_by_std)
    return by_turn.gather(1, rollout.batch.turn_index)


@recipe(Config, config="grpo", reads="prompts")
def main(cfg: Config, run: Run) -> None:
    policy = run.policy
    reference = run.models.reference() if cfg.loss.beta else None
    objective = partial(policy_loss, cfg=cfg.loss)
    limit, bonus = cfg.rollout.max_new_tokens, cfg.loss.entropy_coef
    spread = run.state.setdefault("spread", torch.ones(len(run.dataset)))  # each prompt's reward std

    def explore(step: Step) -> tuple[Rollout, Tensor]:
        chosen = torch.multinomial(spread + 0.05, min(cfg.train.batch_size, len(spread)))  # [prompts]
        step.examples = [run.dataset[position] for position in chosen]
        rollout = run.rollout(step)
        rewards = run.reward(step, rollout)
        spread[chosen] = rewards.std(-1).nan_to_num(0)
        return rollout, rewards

    for step in run.steps():
        draw = partial(explore, step)
        rollout, rewards = draw()  # rewards: [prompts, group_size]
        rollout, rewards = resample(rollout, rewards, draw, cfg.loss.resample_rounds, cfg.loss.turn_discount)
        batch, mask = rollout.batch, rollout.loss_mask(cfg.loss.mask_truncated)

        rewards += overlong_penalty(rollout.longest_turns, limit, cfg.loss.overlong_fraction).view_as(rewards)
        advantages = token_advantages(rollout, rewards, cfg.loss) * mask  # [N, R]

        # Rows whose gradient would be zero are skipped. They still count in the loss's denominators.
        has_gradient = mask if reference or bonus else advantages != 0
        idle = ~has_gradient.any(-1)
        reference_logprobs = reference.score(batch, skip=idle) if reference else None  # [N, R]

        # In the first update, p_old equals p. Each later minibatch is scored in the layout of its update,
        # because in bf16 the rounding of a different layout could alone exceed GSPO's clip range.
        updates = step.updates(batch)
        old_logprobs = [None, *(policy.score(batch.select(rows), skip=idle[rows]) for rows in updates[1:])]

        for rows, old in zip(updates, old_logprobs):
            minibatch = batch.select(rows)
            kept = policy.high_entropy_tokens(minibatch, mask[rows], cfg.loss.top_entropy_quantile)
            update = policy.update(
                minibatch,
                objective,
                skip=idle[rows],
                weights=token_weights(mask[rows], cfg.loss.reduction, limit),
                advantages=advantages[rows] * kept,
                old=old,
                reference=None if reference_logprobs is None else reference_logprobs[rows],
                sampled=rollout.logprobs[rows],
                with_entropy=bool(bonus),
                entropy_weights=bonus * token_weights(kept) if bonus else None,
            )
            step.log_update(update)


if __name__ == "__main__":
    main()
