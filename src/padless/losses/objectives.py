"""The objectives. Each takes the model's `[n, R]` outputs for some rows, then those rows of its columns."""

from itertools import groupby

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from padless.batch import Batch, Sequence
from padless.config import DPOLossConfig, KTOLossConfig, PolicyLossConfig, RewardModelLossConfig
from padless.losses.sums import Loss, Mean


def sft_loss(logprobs: Tensor, weights: Tensor) -> Loss:
    return Loss(-(weights * logprobs).sum())


def dpo_loss(
    logprobs: Tensor,
    cfg: DPOLossConfig,
    weights: Tensor,  # [n]
    mask: Tensor,  # [n, R]
    reference: Tensor,  # [n] the reference's log-prob of each whole reply
) -> Loss:
    """Rows alternate: chosen, rejected."""
    log_ratios = logprobs.where(mask, 0).sum(-1) - reference
    gap = log_ratios[0::2] - log_ratios[1::2]
    margin = cfg.beta * gap
    if cfg.name == "ipo":
        losses = (gap - 1 / (2 * cfg.beta)) ** 2
    else:
        losses = -(1 - cfg.label_smoothing) * F.logsigmoid(margin) - cfg.label_smoothing * F.logsigmoid(
            -margin
        )
    metrics = {
        "margin": Mean.of(margin),
        "accuracy": Mean.of(gap > 1e-3),  # a tie stays a tie, whichever way a layout rounds it
        "chosen_reward": Mean.of(cfg.beta * log_ratios[0::2]),
        "rejected_reward": Mean.of(cfg.beta * log_ratios[1::2]),
    }
    return Loss((weights[0::2] * losses).sum(), metrics)


def kto_loss(
    logprobs: Tensor,
    cfg: KTOLossConfig,
    baseline: float,  # the KL term, of the whole update
    weights: Tensor,  # [n]
    mask: Tensor,  # [n, R]
    desirable: Tensor,  # [n]
    reference: Tensor,  # [n] the reference's log-prob of each whole reply
) -> Loss:
    log_ratios = logprobs.where(mask, 0).sum(-1) - reference
    gains = cfg.beta * torch.where(desirable, log_ratios - baseline, baseline - log_ratios)
    losses = torch.where(desirable, cfg.desirable_weight, cfg.undesirable_weight) * torch.sigmoid(-gains)
    kinds = {"desirable_reward": desirable, "undesirable_reward": ~desirable}
    metrics = {name: Mean.of(cfg.beta * log_ratios, rows) for name, rows in kinds.items() if rows.any()}
    return Loss((weights * losses).sum(), metrics)


def bradley_terry_loss(
    scores: Tensor,  # [n, 1]
    cfg: RewardModelLossConfig,
    weights: Tensor,  # [n]
    margins: Tensor,  # [n]
) -> Loss:
    """Rows alternate: chosen, rejected."""
    chosen, rejected = scores[0::2, -1], scores[1::2, -1]
    losses = -F.logsigmoid(chosen - rejected - margins[0::2]) + cfg.center * (chosen + rejected) ** 2
    metrics = {
        "accuracy": Mean.of(chosen - rejected > 1e-5),  # a tie stays a tie, whichever way a layout rounds it
        "margin": Mean.of(chosen - rejected),
        "score": Mean.of(scores),
    }
    return Loss((weights[0::2] * losses).sum(), metrics)


def divergence_loss(divergences: Tensor, weights: Tensor) -> Loss:
    return Loss((weights * divergences).sum())


def sampled_kl_loss(logprobs: Tensor, cap: float, weights: Tensor, teacher: Tensor, sampled: Tensor) -> Loss:
    """An estimate of each position's reverse KL, and of its gradient, from the one token that was drawn.

    All are `[n, R]`. `sampled` holds the log-probs that the tokens were drawn with.
    """
    mask, fixed = weights > 0, logprobs.detach()
    gap = (fixed - sampled).where(mask, 0)
    estimates = gap.exp().clamp(max=cap) * (fixed - teacher).where(mask, 0)
    # The last factor is 1, and brings in the log-prob's gradient.
    total = (weights * estimates * (logprobs - fixed).exp()).sum()
    return Loss(total, {"logprob_gap": Mean.of(gap.abs(), mask)})


def policy_loss(
    logprobs: Tensor,
    cfg: PolicyLossConfig,
    weights: Tensor,  # [n, R]
    advantages: Tensor,  # [n] or [n, R]
    old: Tensor | None = None,  # [n, R] log-probs before the step's first update; None in that update
    reference: Tensor | None = None,  # [n, R] adds the KL term
    sampled: Tensor | None = None,  # [n, R] log-probs that the decoder drew the tokens with
) -> Loss:
    """The clipped surrogate of PPO, GRPO, GSPO, Dr. GRPO and DAPO, or CISPO's."""
    mask = weights > 0
    old = logprobs.detach() if old is None else old
    advantages = advantages[:, None] if advantages.ndim == 1 else advantages

    gap = None if sampled is None else (old - sampled).where(mask, 0)
    if cfg.surrogate == "cispo":
        # A truncated weight still passes its token's gradient, where a clipped ratio passes none.
        ratio = (logprobs.detach() - (old if sampled is None else sampled)).where(mask, 0).exp()
        weight = ratio.clamp(max=cfg.importance_cap)
        losses, is_clipped = -weight * advantages * logprobs, weight < ratio
    else:
        log_ratio = (logprobs - old).where(mask, 0)
        if cfg.ratio == "sequence":
            # GSPO-token: every token has the sequence's ratio, but passes on only its own gradient, so it
            # keeps its own advantage. With one advantage a sequence, this is GSPO's gradient exactly.
            fixed = log_ratio.detach()
            log_ratio = (
                log_ratio - fixed + fixed.sum(-1, keepdim=True) / mask.sum(-1, keepdim=True).clamp(min=1)
            )
        ratio = log_ratio.exp()
        free, clipped = ratio * advantages, ratio.clamp(1 - cfg.clip_low, 1 + cfg.clip_high) * advantages
        losses, is_clipped = -torch.minimum(free, clipped), clipped < free
        if gap is not None and cfg.importance_cap:
            losses = losses * gap.exp().clamp(max=cfg.importance_cap)

    metrics = {"clip_fraction": Mean.of(is_clipped, mask)}
    if gap is not None:
        metrics["logprob_gap"] = Mean.of(gap.abs(), mask)
    if reference is not None:
        drift = (reference - logprobs).where(mask, 0)
        kl = drift.expm1() - drift  # an estimate that is unbiased and never negative
        losses = losses + cfg.beta * kl
        metrics["kl"] = Mean.of(kl, mask)
    return Loss((weights * losses.where(mask, 0)).sum(), metrics)


def value_loss(values: Tensor, clip: float, weights: Tensor, returns: Tensor, old: Tensor) -> Loss:
    """PPO's clipped squared error. All are `[n, R]`."""
    mask = weights > 0
    free = (values - returns).where(mask, 0) ** 2
    clipped = (values.clamp(old - clip, old + clip) - returns).where(mask, 0) ** 2
    metrics = {"clip_fraction": Mean.of(clipped > free, mask), "value": Mean.of(values, mask)}
    return Loss((weights * torch.maximum(free, clipped)).sum() / 2, metrics)


# MERGED: KTO's estimate of the KL term: each prompt, with a completion that was written for another.


def mismatched(batch: Batch, max_length: int) -> list[Sequence]:
    """Completions move down the batch until they have left their own prompt. One that is too long is cut."""
    sequences = batch.sequences
    prompts = [each.tokens[: each.prompt_length].tobytes() for each in sequences]
    shift = max(len(list(run)) for _, run in groupby(prompts))
    return [
        _joined(sequence, sequences[number - shift], max_length)
        for number, sequence in enumerate(sequences)
        if prompts[number] != prompts[number - shift]
    ]


def _joined(asking: Sequence, replying: Sequence, max_length: int) -> Sequence:
    start, room = asking.prompt_length, max_length - asking.prompt_length
    mask = None if replying.loss_mask is None else replying.loss_mask[:room]
    return Sequence(np.concatenate([asking.tokens[:start], replying.response[:room]]), start, mask)
