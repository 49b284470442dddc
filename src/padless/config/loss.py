"""Schemas of the `loss` section, one for each family of objectives.

A schema's `models` property names the models that the loss needs beside the policy, so that their memory is
known before any of them loads.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

from padless.config.fields import choice, number, setting
from padless.errors import UserError


@dataclass
class DPOLossConfig:
    """Direct preference optimisation and its variants."""

    name: str = choice(
        *("sigmoid", "ipo", "hinge", "robust", "apo_zero", "apo_down", "simpo", "orpo"),
        help="The preference loss. Set it with `loss=`, which also sets that loss's defaults.",
    )
    beta: float = number(
        0.1,
        above=0,
        help="How closely the policy is held to the reference model. Higher is closer. In SimPO it scales "
        "the mean log-probs, and in ORPO it is the weight of the odds-ratio term.",
    )
    label_smoothing: float = number(
        0.0,
        at_least=0,
        below=0.5,
        help="The share of preferences that `loss=sigmoid` or `loss=robust` assumes to be flipped.",
    )
    simpo_gamma: float = number(
        0.0,
        at_least=0,
        help="For `loss=simpo`, the margin by which the chosen reply should outscore the rejected one.",
    )
    sft_weight: float = number(
        0.0,
        at_least=0,
        help="Add the SFT loss of the chosen replies, with this weight. ORPO has that loss already, so its "
        "weight there is 1 plus this.",
    )

    def check(self) -> None:
        if self.label_smoothing and self.name not in ("sigmoid", "robust"):
            raise UserError("loss.label_smoothing needs loss=sigmoid or loss=robust.")
        if self.simpo_gamma and self.name != "simpo":
            raise UserError("loss.simpo_gamma needs loss=simpo.")

    @property
    def has_reference(self) -> bool:
        return self.name not in ("simpo", "orpo")

    @property
    def nll_weight(self) -> float:
        """The whole weight of the chosen replies' SFT loss, with the share that is part of ORPO."""
        return self.sft_weight + (self.name == "orpo")

    @property
    def models(self) -> tuple[str, ...]:
        return ("reference",) if self.has_reference else ()


@dataclass
class PolicyLossConfig:
    """The policy-gradient objective that GRPO and PPO share."""

    surrogate: str = choice(
        "clipped",
        "cispo",
        help="`clipped` is PPO's clipped objective. `cispo` weighs each log-prob by a truncated importance "
        "ratio instead.",
    )
    ratio: str = choice(
        "token",
        "sequence",
        help="Whether each token has its own probability ratio, or a sequence has the geometric mean of its "
        "tokens' ratios, as in GSPO.",
    )
    clip_low: float = number(
        0.2, at_least=0, below=1, help="The probability ratio is clipped from below at 1 - clip_low."
    )
    clip_high: float = number(
        0.2, at_least=0, help="The probability ratio is clipped from above at 1 + clip_high."
    )
    reduction: str = choice(
        "sequence_mean",
        "token_mean",
        "constant_length",
        help="How token losses are averaged: within each sequence and then over sequences, over all tokens, "
        "or as their sum divided by sequences x `rollout.max_new_tokens` (Dr. GRPO).",
    )
    beta: float = number(
        0.0,
        at_least=0,
        help="The weight of the KL penalty to the starting model. GRPO adds the penalty to the loss, and PPO "
        "takes it off each token's reward. With 0, no reference model is needed.",
    )
    mask_truncated: bool = setting(
        False, help="Give no weight to completions that were cut off by a length limit."
    )
    importance_cap: float | None = number(
        None,
        above=0,
        help="Weigh each token by min(its probability in the trainer / its probability when it was sampled, "
        "this cap), to correct for bf16 rounding and samples from older weights. null turns this off. If "
        "you do not set it, it changes with `engine`, even on a resume.",
    )
    turn_discount: float | None = number(
        None,
        at_least=0,
        help="Credit each turn of an episode with its own reward and the later ones, discounted by this "
        "factor for each turn, from 0 to 1. null credits every turn with the episode's total reward.",
    )

    def check(self) -> None:
        if (self.turn_discount or 0) > 1:
            raise UserError(f"loss.turn_discount must be at most 1, not {self.turn_discount}.")
        if self.surrogate != "cispo":
            return
        if not self.importance_cap:
            raise UserError("CISPO needs loss.importance_cap, the upper limit of its importance weights.")
        for key in ("ratio", "clip_low", "clip_high"):
            if getattr(self, key) != getattr(PolicyLossConfig, key):
                raise UserError(
                    f"CISPO has no loss.{key}. It truncates each token's weight at loss.importance_cap."
                )

    @property
    def models(self) -> tuple[str, ...]:
        return ("reference",) if self.beta else ()


@dataclass
class GRPOLossConfig(PolicyLossConfig):
    """Group relative policy optimisation and its variants: GSPO, Dr. GRPO, DAPO and CISPO."""

    scale_by_std: bool = setting(True, help="Divide advantages by the standard deviation of their group.")
    resample_rounds: int = number(
        0,
        at_least=0,
        help="The most extra batches of prompts that a step samples, to replace groups whose rewards are "
        "all equal (DAPO's dynamic sampling).",
    )
    overlong_fraction: float = number(
        0.0,
        at_least=0,
        below=1,
        help="DAPO's length penalty. With 0.2, it grows linearly from 0 to 1 over the last 20% of "
        "`rollout.max_new_tokens`. 0 turns it off.",
    )
    entropy_coef: float = number(
        0.0,
        help="The entropy bonus: this times the mean entropy of the sampled tokens' distributions is taken "
        "off the loss.",
    )
    top_entropy_quantile: float = number(
        1.0,
        at_least=0,
        help="The share of an update's tokens, those of the highest entropy, that get the policy gradient "
        "and the entropy bonus. Below 1, each update takes one more forward pass.",
    )

    def check(self) -> None:
        super().check()
        if self.top_entropy_quantile > 1:
            raise UserError(f"loss.top_entropy_quantile must be at most 1, not {self.top_entropy_quantile}.")


@dataclass
class PPOLossConfig(PolicyLossConfig):
    """Proximal policy optimisation, with a critic."""

    gamma: float = number(1.0, at_least=0, help="The discount factor for each token, at most 1.")
    gae_lambda: float = number(
        0.95, at_least=0, help="Lambda in generalised advantage estimation, at most 1."
    )
    value_clip: float = number(
        0.2, above=0, help="The value loss clips each value to within this distance of its old value."
    )
    critic_lr: float = number(
        1e-5, at_least=0, help="The critic's peak learning rate. By default it is `optimizer.lr`."
    )
    missing_eos_penalty: float = number(
        0.0, at_least=0, help="The amount taken off the reward of a completion that hit the length limit."
    )
    critic_warmup_steps: int | None = number(
        0,
        at_least=0,
        help="The number of initial steps in which only the critic learns. null is a tenth of the run, at "
        "most 20.",
    )

    def check(self) -> None:
        super().check()
        if max(self.gamma, self.gae_lambda) > 1:
            raise UserError("loss.gamma and loss.gae_lambda must be at most 1.")
        if self.ratio != "token":
            raise UserError("PPO's advantages are per token, so loss.ratio must be token.")

    def critic_warmup(self, steps: int, policy_has_moved: bool) -> int:
        """Return the number of initial steps in which only the critic learns, in a run of `steps` steps.

        If `critic_warmup_steps` is null, the default is a tenth of the steps, at most 20, and always leaves
        the policy at least one step. The default is 0 if the policy has been updated already, so that
        extending a run does not pause the policy again.
        """
        if self.critic_warmup_steps is None:
            return 0 if policy_has_moved else min(math.ceil(steps / 10), 20, steps - 1)
        return self.critic_warmup_steps

    @property
    def models(self) -> tuple[str, ...]:
        return (*super().models, "critic")


@dataclass
class KTOLossConfig:
    """Kahneman-Tversky optimisation, on replies that are labelled good or bad."""

    name: str = choice("kto", help="The loss. Set it with `loss=`.")
    beta: float = number(
        0.1, above=0, help="How closely the policy is held to the reference model. Higher is closer."
    )
    desirable_weight: float = number(
        1.0,
        at_least=0,
        help="The weight of replies labelled good. If you set neither this nor `loss.undesirable_weight`, "
        "and one label is over twice as frequent as the other, the rarer label's weight becomes the ratio "
        "of their counts.",
    )
    undesirable_weight: float = number(1.0, at_least=0, help="The weight of replies labelled bad.")

    @property
    def models(self) -> tuple[str, ...]:
        return ("reference",)


@dataclass
class RewardModelLossConfig:
    """The Bradley-Terry loss of a reward model."""

    name: str = choice("bradley_terry", help="The loss. Set it with `loss=`.")
    center: float = number(
        0.0,
        at_least=0,
        help="The weight of the term (chosen score + rejected score)^2, which keeps scores around 0. TRL "
        "suggests 0.01.",
    )


@dataclass
class DistillLossConfig:
    """The divergence between a student's and a teacher's next-token distributions."""

    name: str = choice(
        "reverse_kl", "forward_kl", "jsd", "sampled_kl", help="The divergence. Set it with `loss=`."
    )
    beta: float = number(
        0.5, above=0, below=1, help="For `loss=jsd`, the teacher's share of the mixed distribution."
    )
    reduction: str = choice(
        "token_mean",
        "sequence_mean",
        help="How token losses are averaged: over all tokens, or within each sequence and then over "
        "sequences.",
    )
    importance_cap: float = number(
        2.0,
        above=0,
        help="`loss=sampled_kl` weighs each token by min(the student's current probability / its "
        "probability when it was sampled, this cap), to correct for updates made since sampling.",
    )

    OWNERS: ClassVar = {"beta": "jsd", "importance_cap": "sampled_kl"}  # the only loss that reads each key

    def check(self) -> None:
        for key, owner in self.OWNERS.items():
            if self.name != owner and getattr(self, key) != getattr(DistillLossConfig, key):
                raise UserError(f"loss.{key} needs loss={owner}.")
