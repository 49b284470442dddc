"""The `loss` group: one schema for each family of objectives."""

from dataclasses import dataclass
from typing import ClassVar

from padless.config.fields import choice, number
from padless.errors import UserError


@dataclass
class DPOLossConfig:
    name: str = choice("sigmoid", "ipo")
    beta: float = number(0.1, above=0)
    label_smoothing: float = number(0.0, at_least=0, below=0.5)

    def check(self) -> None:
        if self.name == "ipo" and self.label_smoothing:
            raise UserError("loss.label_smoothing needs loss=sigmoid.")

    @property
    def models(self) -> tuple[str, ...]:
        """Those that the loss needs beside the policy, so that their memory is known before any loads."""
        return ("reference",)


@dataclass
class PolicyLossConfig:
    surrogate: str = choice("clipped", "cispo")
    ratio: str = choice("token", "sequence")
    clip_low: float = number(0.2, at_least=0, below=1)
    clip_high: float = number(0.2, at_least=0)
    reduction: str = choice("sequence_mean", "token_mean", "constant_length")
    beta: float = number(0.0, at_least=0)  # weight of the KL term to the starting model
    mask_truncated: bool = False  # completions that were cut off carry no weight
    importance_cap: float | None = number(None, above=0)  # weigh by min(trainer / sampler, cap)

    def check(self) -> None:
        if self.surrogate != "cispo":
            return
        if not self.importance_cap:
            raise UserError("CISPO needs loss.importance_cap, where it truncates its weights.")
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
    scale_by_std: bool = True
    resample_rounds: int = number(0, at_least=0)  # extra draws that replace groups with equal rewards
    overlong_fraction: float = number(0.0, at_least=0, below=1)  # the penalised end of max_new_tokens


@dataclass
class PPOLossConfig(PolicyLossConfig):
    gamma: float = number(1.0, at_least=0)
    gae_lambda: float = number(0.95, at_least=0)
    value_clip: float = number(0.2, above=0)
    critic_lr: float = number(1e-5, at_least=0)
    missing_eos_penalty: float = number(0.0, at_least=0)  # off the score of a completion that was cut off
    critic_warmup_steps: int | None = number(0, at_least=0)  # only the critic learns; null suits the run

    def check(self) -> None:
        super().check()
        if max(self.gamma, self.gae_lambda) > 1:
            raise UserError("loss.gamma and loss.gae_lambda must be at most 1.")
        if self.ratio != "token":
            raise UserError("PPO's advantages are per token, so loss.ratio must be token.")

    def critic_warmup(self, steps: int, policy_has_moved: bool) -> int:
        """By default a tenth of the run, at most 20 steps, and never all. Extending a run adds none."""
        if self.critic_warmup_steps is None:
            return 0 if policy_has_moved else min(-(-steps // 10), 20, steps - 1)
        return self.critic_warmup_steps

    @property
    def models(self) -> tuple[str, ...]:
        return (*super().models, "critic")


@dataclass
class KTOLossConfig:
    name: str = choice("kto")
    beta: float = number(0.1, above=0)
    desirable_weight: float = number(1.0, at_least=0)
    undesirable_weight: float = number(1.0, at_least=0)

    @property
    def models(self) -> tuple[str, ...]:
        return ("reference",)


@dataclass
class RewardModelLossConfig:
    name: str = choice("bradley_terry")
    center: float = number(0.0, at_least=0)  # weight of the term that keeps a pair's scores around 0


@dataclass
class DistillLossConfig:
    name: str = choice("reverse_kl", "forward_kl", "jsd", "sampled_kl")
    beta: float = number(0.5, above=0, below=1)  # the teacher's share of the mixture in `jsd`
    reduction: str = choice("token_mean", "sequence_mean")
    importance_cap: float = number(2.0, above=0)  # `sampled_kl` weighs by min(student / sampler, cap)

    OWNERS: ClassVar = {"beta": "jsd", "importance_cap": "sampled_kl"}  # the one loss that reads each key

    def check(self) -> None:
        for key, owner in self.OWNERS.items():
            if self.name != owner and getattr(self, key) != getattr(DistillLossConfig, key):
                raise UserError(f"loss.{key} needs loss={owner}.")
