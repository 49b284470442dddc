"""The built-in losses, which a recipe passes to a model's `update` method (`Learner.update`).

Each takes the model's `[n rows, R response positions]` outputs for one microbatch, and the same rows of the
tensors that the recipe passed to `update`. Bind any other argument, such as `cfg`, with `functools.partial`.
"""

from itertools import groupby

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from padless.batch import Batch, Sequence
from padless.config import DPOLossConfig, KTOLossConfig, PolicyLossConfig, RewardModelLossConfig
from padless.errors import UserError
from padless.losses.reduction import Loss, Mean

# DPO's accuracy counts a chosen reply as the winner only if its log-ratio leads by more than this. So
# rounding, which differs between padding layouts, cannot break a tie.
TIE_MARGIN = 1e-3


def sft_loss(logprobs: Tensor, weights: Tensor) -> Loss:
    """Return the weighted negative log-likelihood. `weights` is `[n, R]`, from `token_weights`."""
    return Loss(-(weights * logprobs).sum())


def dpo_loss(
    logprobs: Tensor,
    cfg: DPOLossConfig,
    weights: Tensor,  # [n]
    mask: Tensor,  # [n, R]
    reference: Tensor | None = None,  # [n] the reference's log-prob of each entire reply
    sft_weights: Tensor | None = None,  # [n, R]
) -> Loss:
    """Return the preference loss that `cfg` names. Rows alternate between chosen and rejected replies.

    `weights` comes from `pair_weights`, and `mask` marks the tokens that count in a reply's log-prob. SimPO
    and ORPO need no `reference`. ORPO and `cfg.sft_weight` need `sft_weights`, from `chosen_weights`.
    """
    scores = logprobs.where(mask, 0).sum(-1)
    if not cfg.has_reference:
        scores = scores / mask.sum(-1).clamp(min=1)
    elif reference is None:
        raise ValueError(f"loss={cfg.name} needs the reference model's log-probs as `reference`.")
    else:
        scores = scores - reference
    chosen, rejected = scores[0::2], scores[1::2]
    gap = chosen - rejected
    total = (weights[0::2] * _pair_losses(chosen, rejected, cfg)).sum()
    metrics = {
        "margin": Mean.of(cfg.beta * gap),
        "accuracy": Mean.of(gap > TIE_MARGIN),
        "chosen_reward": Mean.of(cfg.beta * chosen),
        "rejected_reward": Mean.of(cfg.beta * rejected),
    }
    if cfg.nll_weight:
        if sft_weights is None:
            raise UserError(
                "loss=orpo and loss.sft_weight need the recipe to pass `sft_weights=chosen_weights(mask)` to "
                "dpo_loss, as padless's dpo.py does."
            )
        total = total + cfg.nll_weight * sft_loss(logprobs, sft_weights).total
        metrics["nll"] = Mean.of(-logprobs[0::2], mask[0::2])
    return Loss(total, metrics)


def _pair_losses(chosen: Tensor, rejected: Tensor, cfg: DPOLossConfig) -> Tensor:
    """Return each pair's loss from its replies' log-ratios or, without a reference, their mean log-probs."""
    beta, flipped = cfg.beta, cfg.label_smoothing
    margin = beta * (chosen - rejected)
    match cfg.name:
        case "sigmoid":
            return -(1 - flipped) * F.logsigmoid(margin) - flipped * F.logsigmoid(-margin)
        case "robust":
            return (flipped * F.logsigmoid(-margin) - (1 - flipped) * F.logsigmoid(margin)) / (
                1 - 2 * flipped
            )
        case "ipo":
            return (chosen - rejected - 1 / (2 * beta)) ** 2
        case "hinge":
            return F.relu(1 - margin)
        case "apo_zero":
            return torch.sigmoid(-beta * chosen) + torch.sigmoid(beta * rejected)
        case "apo_down":
            return torch.sigmoid(beta * chosen) + torch.sigmoid(-margin)
        case "simpo":
            return -F.logsigmoid(margin - cfg.simpo_gamma)
        case "orpo":
            return -beta * F.logsigmoid(_log_odds(chosen) - _log_odds(rejected))
    raise ValueError(f"There is no preference loss named {cfg.name!r}.")


def _log_odds(logprobs: Tensor) -> Tensor:
    """Return log(p / (1 - p)). It stays finite where p has rounded to 1."""
    logprobs = logprobs.clamp(max=-torch.finfo(torch.float32).eps)
    return logprobs - (-logprobs.expm1()).log()


def kto_loss(
    logprobs: Tensor,
    cfg: KTOLossConfig,
    baseline: float,  # the estimate of the policy's KL from the reference, over the entire update
    weights: Tensor,  # [n]
    mask: Tensor,  # [n, R]
    desirable: Tensor,  # [n]
    reference: Tensor,  # [n] the reference's log-prob of each entire reply
) -> Loss:
    """Return KTO's loss for replies that are each labelled desirable or undesirable."""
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
    margins: Tensor,  # [n] by how much each chosen reply should win
) -> Loss:
    """Return a reward model's Bradley-Terry loss. Rows alternate between chosen and rejected replies.

    `cfg.center` weighs a penalty that keeps the scores centred on zero.
    """
    chosen, rejected = scores[0::2, -1], scores[1::2, -1]
    losses = -F.logsigmoid(chosen - rejected - margins[0::2]) + cfg.center * (chosen + rejected) ** 2
    metrics = {
        "accuracy": Mean.of(chosen - rejected > 1e-5),  # the margin keeps rounding from breaking a tie
        "margin": Mean.of(chosen - rejected),
        "score": Mean.of(scores),
    }
    return Loss((weights[0::2] * losses).sum(), metrics)


def divergence_loss(divergences: Tensor, weights: Tensor) -> Loss:
    """Return the weighted sum of the `[n, R]` divergences that `against=Divergence.of(...)` gives."""
    return Loss((weights * divergences).sum())


def sampled_kl_loss(logprobs: Tensor, cap: float, weights: Tensor, teacher: Tensor, sampled: Tensor) -> Loss:
    """Return an estimate of the reverse KL from a teacher that needs only the sampled tokens' log-probs.

    All tensors are `[n, R]`. `teacher` has the teacher's log-probs, and `sampled` those with which the engine
    drew the tokens. The importance weight between the policy and the engine is capped at `cap`.
    """
    mask, detached = weights > 0, logprobs.detach()
    gap = (detached - sampled).where(mask, 0)
    estimates = gap.exp().clamp(max=cap) * (detached - teacher).where(mask, 0)
    # `exp(logprobs - detached)` equals 1, but has the gradient of the log-prob.
    total = (weights * estimates * (logprobs - detached).exp()).sum()
    return Loss(total, {"logprob_gap": Mean.of(gap.abs(), mask)})


def policy_loss(
    logprobs: Tensor,
    cfg: PolicyLossConfig,
    weights: Tensor,  # [n, R]
    advantages: Tensor,  # [n] or [n, R]
    old: Tensor | None = None,  # [n, R] log-probs before the step's first update; None in that update
    reference: Tensor | None = None,  # [n, R] the reference's log-probs, which add a KL penalty
    sampled: Tensor | None = None,  # [n, R] log-probs with which the engine drew the tokens
    entropy: Tensor | None = None,  # [n, R] from `update(..., with_entropy=True)`
    entropy_weights: Tensor | None = None,  # [n, R] the entropy bonus's coefficient and reduction
) -> Loss:
    """Return the clipped policy-gradient loss of PPO, GRPO, GSPO, Dr. GRPO or DAPO, or CISPO's loss.

    `cfg` selects the ratio, the clip range and the surrogate, and `weights` holds the reduction. With
    `sampled` and `cfg.importance_cap`, a truncated importance weight corrects for the difference between the
    engine's log-probs and the trainer's.
    """
    mask = weights > 0
    old = logprobs.detach() if old is None else old
    advantages = advantages[:, None] if advantages.ndim == 1 else advantages

    gap = None if sampled is None else (old - sampled).where(mask, 0)
    if cfg.surrogate == "cispo":
        # CISPO caps a detached importance weight, so a capped token still has a gradient, unlike in PPO.
        ratio = (logprobs.detach() - (old if sampled is None else sampled)).where(mask, 0).exp()
        weight = ratio.clamp(max=cfg.importance_cap)
        losses, is_clipped = -weight * advantages * logprobs, weight < ratio
    else:
        log_ratio = (logprobs - old).where(mask, 0)
        if cfg.ratio == "sequence":
            # GSPO-token: every token has the sequence's ratio, but passes on only its own gradient, so it
            # keeps its own advantage. With one advantage a sequence, this is GSPO's gradient exactly.
            detached = log_ratio.detach()
            mean = detached.sum(-1, keepdim=True) / mask.sum(-1, keepdim=True).clamp(min=1)
            log_ratio = log_ratio - detached + mean
        ratio = log_ratio.exp()
        unclipped = ratio * advantages
        clipped = ratio.clamp(1 - cfg.clip_low, 1 + cfg.clip_high) * advantages
        losses, is_clipped = -torch.minimum(unclipped, clipped), clipped < unclipped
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
    total = (weights * losses.where(mask, 0)).sum()
    if entropy is not None:
        metrics["entropy"] = Mean.of(entropy, mask)
    if entropy_weights is not None:
        if entropy is None:
            raise UserError("`entropy_weights` needs `update(..., with_entropy=True)`.")
        total = total - (entropy_weights * entropy).sum()
    return Loss(total, metrics)


def value_loss(values: Tensor, clip: float, weights: Tensor, returns: Tensor, old: Tensor) -> Loss:
    """Return PPO's clipped value loss: half the squared error between `values` and `returns`.

    All tensors are `[n, R]`. `old` has the values from before the step, and `clip` is the range around those.
    """
    mask = weights > 0
    unclipped = (values - returns).where(mask, 0) ** 2
    clipped = (values.clamp(old - clip, old + clip) - returns).where(mask, 0) ** 2
    metrics = {"clip_fraction": Mean.of(clipped > unclipped, mask), "value": Mean.of(values, mask)}
    return Loss((weights * torch.maximum(unclipped, clipped)).sum() / 2, metrics)


def mismatched(batch: Batch, max_length: int) -> list[Sequence]:
    """Return each prompt joined to a completion of another prompt, from which KTO estimates its KL term.

    Completions are shifted along the batch by the largest number of consecutive rows with one prompt. A row
    that still gets a completion of its own prompt is left out. Sequences are truncated to `max_length`.
    """
    sequences = batch.sequences
    prompts = [sequence.tokens[: sequence.prompt_length].tobytes() for sequence in sequences]
    shift = max(len(list(run)) for _, run in groupby(prompts))
    return [
        _replace_response(sequence, sequences[index - shift], max_length)
        for index, sequence in enumerate(sequences)
        if prompts[index] != prompts[index - shift]
    ]


def _replace_response(sequence: Sequence, donor: Sequence, max_length: int) -> Sequence:
    start, room = sequence.prompt_length, max_length - sequence.prompt_length
    mask = None if donor.loss_mask is None else donor.loss_mask[:room]
    return Sequence(np.concatenate([sequence.tokens[:start], donor.response[:room]]), start, mask)
