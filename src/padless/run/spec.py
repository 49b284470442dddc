"""`RecipeSpec`, the arguments of a recipe's `@recipe` decorator, and the check of a config against them."""

from dataclasses import dataclass
from typing import Literal

from padless.batch import Kind
from padless.config import RunConfig
from padless.errors import UserError

Trained = Literal["policy", "reward_model"]


@dataclass(frozen=True)
class RecipeSpec:
    """A recipe's data format, the type of model that it trains, and whether it learns from rewards."""

    kind: Kind
    trains: Trained = "policy"
    from_rewards: bool = True  # False for a recipe that generates but only logs its rewards

    def __post_init__(self) -> None:
        if self.has_rollouts and not self.can_generate:
            raise ValueError('A recipe with reads="prompts" generates, so it must train a policy.')

    @property
    def has_rollouts(self) -> bool:
        """Whether the recipe trains on completions that its policy generates."""
        return self.kind == "prompts"

    @property
    def needs_reward(self) -> bool:
        """Whether the recipe learns from rewards, so that its config must name one."""
        return self.has_rollouts and self.from_rewards

    @property
    def paired(self) -> bool:
        """Whether each example is a chosen and a rejected sequence, whose loss is taken together."""
        return self.kind == "pairs"

    @property
    def can_generate(self) -> bool:
        """Whether the trained model is a language model, and not a reward model."""
        return self.trains == "policy"

    def generates(self, eval_only: bool) -> bool:
        """Return whether the run may generate: in RL, or with any language model under `eval_only`."""
        return self.has_rollouts or (eval_only and self.can_generate)

    def max_new_tokens(self, cfg: RunConfig) -> int:
        """Return the limit on a training completion's length, or 0 in a recipe that does not generate."""
        return cfg.rollout.max_new_tokens if self.has_rollouts else 0


def validate_for_recipe(cfg: RunConfig, spec: RecipeSpec) -> None:
    """Raise if the config lacks a reward that the recipe needs, or has settings that it would ignore."""
    if spec.needs_reward and not cfg.dry_run:
        _require_rewards(cfg)
    if not spec.generates(cfg.eval_only):
        _refuse_generation_settings(cfg, spec)


def _require_rewards(cfg: RunConfig) -> None:
    for source in cfg.data_sources.values():
        if source.reward.weights or source.env.active:
            continue
        if source.name:
            raise UserError(
                f"Say what to reward on {source.key}: give it `reward` (math, exact, f1, {{path: <your "
                "function>} or {name_or_path: <a reward model>}) or `env`, or choose reward= for the run."
            )
        raise UserError(
            "Say what to reward on this data: reward=math or reward=exact against an answer column, "
            "reward=file reward.path=<your function>, reward=model, or reward=f1 for word overlap."
        )


def _refuse_generation_settings(cfg: RunConfig, spec: RecipeSpec) -> None:
    unused = [f"eval.{key}" for key in ("top_k", "top_p", "max_new_tokens") if getattr(cfg.eval, key)]
    # Only a user's own reward is refused, since a dataset's config may name a built-in one for RL recipes. A
    # resumed run is not checked, because earlier releases accepted any reward here.
    is_new_run = not (cfg.checkpoint.resume or cfg.checkpoint.branch)
    if is_new_run and (cfg.reward.path or cfg.reward.name_or_path or cfg.reward.url):
        unused.append("A reward of your own")
    if unused:
        alternative = ", or eval_only=true" if spec.can_generate else ""
        raise UserError(f"{unused[0]} needs a recipe that generates, such as grpo.py{alternative}.")

    if any(source.env.active for source in cfg.data_sources.values()):
        raise UserError("An environment needs a recipe that generates, such as grpo.py or ppo.py.")
    if cfg.engine.is_remote:
        raise UserError("engine=vllm needs a recipe that generates, such as grpo.py or ppo.py.")
