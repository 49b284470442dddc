"""What a recipe says that it needs, and what follows from that."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from padless.batch import Kind
from padless.config import RunConfig
from padless.errors import UserError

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


# MERGED: Whether the rewards and environments that were chosen suit the recipe.


def check_rewards_and_environments(cfg: RunConfig, needs: RecipeSpec) -> None:
    parts = cfg.data_sources.values()
    for part in parts if needs.from_rewards and not cfg.dry_run else ():
        if part.reward.weights or part.env.active:
            continue
        if part.name:
            raise UserError(
                f"Say what to reward on {part.key}: give it `reward` (math, exact, f1, {{path: <your "
                "function>} or {name_or_path: <a reward model>}) or `env`, or choose reward= for the run."
            )
        raise UserError(
            "Say what to reward on this data: reward=math or reward=exact against an answer column, "
            "reward=file reward.path=<your function>, reward=model, or reward=f1 for word overlap."
        )
    generates = needs.generates(cfg.eval_only)
    if not generates:
        _refuse_what_needs_completions(cfg, needs)
    has_environment = any(part.env.active for part in parts)
    if (has_environment or cfg.engine.is_remote) and not generates:
        what = "An environment" if has_environment else "engine=vllm"
        raise UserError(f"{what} needs a recipe that generates, such as grpo.py or ppo.py.")


def _refuse_what_needs_completions(cfg: RunConfig, needs: RecipeSpec) -> None:
    given = [f"eval.{key}" for key in ("top_k", "top_p", "max_new_tokens") if getattr(cfg.eval, key)]
    # A data set may name a built-in reward, and a mix may serve several recipes. Earlier runs go on.
    if (cfg.reward.path or cfg.reward.name_or_path) and not (cfg.checkpoint.resume or cfg.checkpoint.branch):
        given.append("A reward of your own")
    if given:
        otherwise = ", or eval_only=true" * needs.can_generate
        raise UserError(f"{given[0]} needs a recipe that generates, such as grpo.py{otherwise}.")
