"""From rewards to advantages, over the whole batch. A reward of NaN marks a sample that has no score."""

import torch
from torch import Tensor

from padless.batch import OF_SEVERAL_TURNS
from padless.errors import UserError


def equal_groups(rewards: Tensor) -> Tensor:
    """`[groups, samples]` to `[groups]`: those in which no sample did better than another."""
    return rewards.nan_to_num(-torch.inf).amax(-1) <= rewards.nan_to_num(torch.inf).amin(-1)


def group_advantages(rewards: Tensor, scale_by_std: bool = True) -> Tensor:
    """`[groups, samples]` to `[N]`. A sample without a score gets 0, and is in no mean or deviation."""
    rewards, scored = rewards.double(), ~rewards.isnan()
    advantages = (rewards - rewards.nanmean(-1, keepdim=True)).where(scored, 0)
    if scale_by_std:
        variance = advantages.square().sum(-1, keepdim=True) / (scored.sum(-1, keepdim=True) - 1)
        advantages /= variance.sqrt() + 1e-6
    # A mean of equal numbers can be off in its last bit, and the division would blow that up.
    return advantages.masked_fill(equal_groups(rewards)[:, None], 0).flatten().float()


def overlong_penalty(lengths: Tensor, limit: int, fraction: float) -> Tensor:
    """DAPO's: 0 until the last `fraction` of the limit begins, then falling evenly to -1 at the limit."""
    if not fraction:
        return torch.zeros(lengths.shape)
    if getattr(lengths, OF_SEVERAL_TURNS, False):
        raise UserError(
            "The overlong penalty is about one turn's limit, and these are whole episodes' lengths. "
            "In your recipe, give it rollout.longest_turns in place of batch.response_lengths."
        )
    return ((limit - lengths) / (fraction * limit) - 1).clamp(max=0)


def token_rewards(scores: Tensor, kl: Tensor, beta: float) -> Tensor:
    """`[N]` and `[N, R]` to `[N, R]`: a KL penalty on every token, and the score on the last."""
    rewards = -beta * kl
    rewards[:, -1:] += scores[:, None]  # columns are left-padded, and empty if every episode was dropped
    return rewards


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """`[N, R]` each. Whatever lies outside the mask is stepped over."""
    advantages = torch.zeros_like(rewards)
    next_value = running = torch.zeros(len(rewards))
    for t in reversed(range(rewards.shape[1])):
        delta = rewards[:, t] + gamma * next_value - values[:, t]
        running = torch.where(mask[:, t], delta + gamma * lam * running, running)
        next_value = torch.where(mask[:, t], values[:, t], next_value)
        advantages[:, t] = running
    return advantages.where(mask, 0)


def whiten(column: Tensor, mask: Tensor) -> Tensor:
    """Mean 0 and variance 1 over the masked entries."""
    if (count := int(mask.count_nonzero())) < 2:
        return torch.zeros_like(column)
    centred = column.where(mask, 0)  # and then in place: a column can be hundreds of megabytes
    centred.sub_(centred.sum(-1).double().sum() / count).mul_(mask)
    variance = torch.linalg.vector_norm(centred, dim=-1).double().square().sum() / (count - 1)
    return centred.mul_(torch.rsqrt(variance + 1e-8))
