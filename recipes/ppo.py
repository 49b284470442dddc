"""Proximal policy optimisation (Schulman et al. 2017, arXiv 1707.06347), as it is used on language models.

    reward_t = -beta log p_old / p_ref, plus the completion's score on its last token
    A        = whiten(GAE(rewards, values))
    policy:    mean over tokens of -min(r A, clip(r, 1 - low, 1 + high) A),  r = p / p_old
    critic:    mean over tokens of max((V - return)^2, (clip(V, V_old +- value_clip) - return)^2) / 2

Unlike in the paper, the critic is a separate copy of the initial model, with its own optimizer and gradient
clipping, so no coefficient weighs the two losses. There is no entropy bonus. A truncated completion ends its
episode and is penalised. During a warm-up, only the critic is updated. With an environment, t runs over the
tokens that were sampled in all of an episode's turns. With loss.turn_discount, each turn's reward is on that
turn's last token, and GAE discounts by that factor from one turn to the next.

    python recipes/ppo.py data=file data.path=prompts.jsonl reward=file reward.path=my_reward.py
"""

from dataclasses import dataclass, field
from functools import partial

import torch

from padless.config import PPOLossConfig, RunConfig
from padless.losses import Mean, gae, policy_loss, token_rewards, token_weights, value_loss, whiten
from padless.run import Run, recipe


@dataclass
class Config(RunConfig):
    loss: PPOLossConfig = field(default_factory=PPOLossConfig)


@recipe(Config, config="ppo", reads="prompts")
def main(cfg: Config, run: Run) -> None:
    policy, critic = run.policy, run.models.critic(cfg.loss.critic_lr)
    reference = run.models.reference() if cfg.loss.beta else None
    policy_objective = partial(policy_loss, cfg=cfg.loss)
    critic_objective = partial(value_loss, clip=cfg.loss.value_clip)

    for step in run.steps():
        rollout = run.rollout(step)
        scores = run.reward(step, rollout).flatten()  # [N]
        scores -= cfg.loss.missing_eos_penalty * rollout.truncated
        batch, mask = rollout.batch, rollout.loss_mask(cfg.loss.mask_truncated)
        idle = ~mask.any(-1)

        # Log-probs and values are [N, R] (rows, response tokens) under every layout.
        old_logprobs, old_values = policy.score(batch, skip=idle), critic.score(batch, skip=idle)
        kl = old_logprobs - reference.score(batch, skip=idle) if reference else torch.zeros_like(old_logprobs)
        if reference:
            step.log({"train/kl": Mean.of(kl, mask)})

        gamma: float | torch.Tensor = cfg.loss.gamma
        if cfg.loss.turn_discount is not None:
            scores = rollout.split_by_turn(scores).gather(1, batch.turn_index).where(batch.turn_ends, 0)
            gamma = gamma * torch.where(batch.turn_ends, cfg.loss.turn_discount, 1.0)  # [N, R]

        rewards = token_rewards(scores, kl, cfg.loss.beta)
        advantages = gae(rewards, old_values, mask, gamma, cfg.loss.gae_lambda)
        returns = advantages + old_values
        advantages = whiten(advantages, mask)

        warmup = cfg.loss.critic_warmup(run.last_step, policy.has_moved)
        for rows in step.updates(batch):
            minibatch = batch.select(rows)
            weights = token_weights(mask[rows], cfg.loss.reduction, cfg.rollout.max_new_tokens)
            if step.number > warmup:
                update = policy.update(
                    minibatch,
                    policy_objective,
                    skip=idle[rows],
                    weights=weights,
                    advantages=advantages[rows],
                    old=old_logprobs[rows],
                    sampled=rollout.logprobs[rows],
                )
                step.log_update(update)
            update = critic.update(
                minibatch,
                critic_objective,
                skip=idle[rows],
                weights=weights,
                returns=returns[rows],
                old=old_values[rows],
            )
            step.log_update(update, "critic")


if __name__ == "__main__":
    main()
