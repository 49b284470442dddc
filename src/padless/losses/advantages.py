"""Turns rewards into advantages, over an entire batch. A reward of NaN marks a sample without a score."""

import torch
from torch import Tensor

# Returns count as equal if they differ by less than this share of the rewards that they were summed from.
RETURN_ROUNDING = 4 * torch.finfo(torch.float32).eps


def equal_groups(rewards: Tensor, tolerance: Tensor | float = 0.0) -> Tensor:
    """Return a `[groups]` mask of the groups in `[groups, samples]` rewards whose scores are all equal."""
    return rewards.nan_to_num(-torch.inf).amax(-1) <= rewards.nan_to_num(torch.inf).amin(-1) + tolerance


def group_advantages(rewards: Tensor, scale_by_std: bool = True) -> Tensor:
    """Return GRPO's `[N]` advantages from `[groups, samples]` rewards: each reward minus its group's mean.

    `scale_by_std` divides them by the group's standard deviation. A sample without a score gets 0, and counts
    in neither statistic.
    """
    rewards, scored = rewards.double(), ~rewards.isnan()
    advantages = (rewards - rewards.nanmean(-1, keepdim=True)).where(scored, 0)
    if scale_by_std:
        variance = advantages.square().sum(-1, keepdim=True) / (scored.sum(-1, keepdim=True) - 1)
        advantages /= variance.sqrt() + 1e-6
    # Force 0 where a group's rewards are all equal: their mean can be off in its last bit, and dividing by
    # the standard deviation would blow that error up.
    return advantages.masked_fill(equal_groups(rewards)[:, None], 0).flatten().float()


def turn_advantages(rewards: Tensor, discount: float, scale_by_std: bool = True) -> Tensor:
    """Return `[N, turns]` advantages from `[groups, samples, turns]` rewards, which are NaN after the end.

    A turn's return is its reward plus `discount` times the next turn's return. `group_advantages` compares it
    with the same turn's returns in the group's episodes that got that far, so a turn that only one episode
    reached gets 0.
    """
    groups, samples, turns = rewards.shape
    returns = rewards.double().nan_to_num(0)
    for turn in reversed(range(turns - 1)):
        returns[..., turn] += discount * returns[..., turn + 1]
    by_turn = returns.masked_fill(rewards.isnan(), torch.nan).mT.flatten(0, 1)  # [groups x turns, samples]
    # Equal returns that were summed from different rewards can differ by rounding, which is no signal.
    tolerance = RETURN_ROUNDING * rewards.abs().nansum(-1).amax(-1).repeat_interleave(turns)
    advantages = group_advantages(by_turn, scale_by_std).view_as(by_turn)
    advantages[equal_groups(by_turn, tolerance)] = 0
    return advantages.view(groups, turns, samples).mT.flatten(0, 1)


def overlong_penalty(lengths: Tensor, limit: int, fraction: float) -> Tensor:
    """Return DAPO's soft length penalty for each of `lengths`, to be added to the rewards.

    It is 0 until the last `fraction` of `limit` begins, and then falls linearly to -1 at `limit`. The limit
    applies to one turn, so pass `rollout.longest_turns` as the lengths.
    """
    if not fraction:
        return torch.zeros(lengths.shape)
    return ((limit - lengths) / (fraction * limit) - 1).clamp(max=0)


def token_rewards(scores: Tensor, kl: Tensor, beta: float) -> Tensor:
    """Return PPO's `[N, R]` rewards: `-beta * kl` at every token, plus each row's score at its last token.

    `kl` is `[N, R]`. `scores` is `[N]`, or `[N, R]` if the scores have their own tokens already.
    """
    rewards = -beta * kl
    if scores.ndim == 2:
        return rewards + scores
    rewards[:, -1:] += scores[:, None]  # columns are left-padded, and empty if every episode was dropped
    return rewards


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: Tensor | float, lam: float) -> Tensor:
    """Return generalised advantage estimates with discount `gamma` and decay `lam`. All tensors are `[N, R]`.

    A tensor `gamma` has the discount from each position to the next. Positions outside `mask` get 0, and the
    recursion skips them.
    """
    advantages = torch.zeros_like(rewards)
    next_value = running = torch.zeros(len(rewards))
    for t in reversed(range(rewards.shape[1])):
        discount = gamma[:, t] if isinstance(gamma, Tensor) else gamma
        delta = rewards[:, t] + discount * next_value - values[:, t]
        running = torch.where(mask[:, t], delta + discount * lam * running, running)
        next_value = torch.where(mask[:, t], values[:, t], next_value)
        advantages[:, t] = running
    return advantages.where(mask, 0)


def whiten(column: Tensor, mask: Tensor) -> Tensor:
    """Return an `[N, R]` tensor normalised to mean 0 and variance 1 where `mask` is true, and 0 elsewhere."""
    if (count := int(mask.count_nonzero())) < 2:
        return torch.zeros_like(column)
    centred = column.where(mask, 0)  # the rest is in place, since a column can be hundreds of megabytes
    centred.sub_(centred.sum(-1).double().sum() / count).mul_(mask)
    variance = torch.linalg.vector_norm(centred, dim=-1).double().square().sum() / (count - 1)
    return centred.mul_(torch.rsqrt(variance + 1e-8))
