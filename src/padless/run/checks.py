"""Whether the rewards and environments that were chosen suit the recipe."""

from padless.config import RunConfig
from padless.errors import UserError
from padless.run.spec import RecipeSpec


def check_rewards_and_environments(cfg: RunConfig, needs: RecipeSpec) -> None:
    parts = cfg.parts.values()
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
