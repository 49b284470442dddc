"""What a recipe says that it needs, and what follows from that."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from padless.batch import Kind
from padless.config import RunConfig

Trained = Literal["policy", "reward_model"]


@dataclass(frozen=True)
class RecipeSpec:
    kind: Kind
    trains: Trained = "policy"
    from_rewards: bool = False  # it learns from a reward, so it must have one
    group_size: int = 1  # completions of each prompt
    new_tokens: int = 0  # room that a prompt leaves for its completion
    temperature: float = 1.0  # in RL the policy is the distribution that completions are drawn from

    @property
    def rollouts(self) -> bool:
        """It trains on its own completions."""
        return self.kind == "prompts"

    @property
    def paired(self) -> bool:
        """An example is a chosen and a rejected sequence, which stay in one microbatch."""
        return self.kind == "pairs"

    @property
    def can_generate(self) -> bool:
        return self.trains == "policy"

    def generates(self, eval_only: bool) -> bool:
        return self.rollouts or (eval_only and self.can_generate)


@dataclass(frozen=True)
class Declared:
    """The arguments of `@recipe`."""

    reads: Kind | Callable[[Any], Kind]
    trains: Trained = "policy"
    from_rewards: bool = True

    def needs(self, cfg: RunConfig) -> RecipeSpec:
        kind = self.reads(cfg) if callable(self.reads) else self.reads
        if kind != "prompts":
            return RecipeSpec(kind, self.trains)
        if self.trains != "policy":
            raise ValueError('A recipe with reads="prompts" generates, so it must train a policy.')
        rollout = cfg.rollout
        return RecipeSpec(
            kind, "policy", self.from_rewards, rollout.group_size, rollout.max_new_tokens, rollout.temperature
        )
