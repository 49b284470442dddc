"""Whether a step of RL had anything to teach the policy."""

from typing import Any

from padless.config import RunConfig


def has_signal(metrics: dict[str, float], samples: list[dict[str, Any]]) -> bool:
    """A gradient alone is no sign of one: PPO's comes from its critic's noise too."""
    tied = metrics.get("rollout/equal_groups") == 1 or len(
        {sample["reward"] for sample in samples}
    ) == 1 < len(samples)
    return not tied and metrics.get("train/grad_norm") != 0


def why_no_signal(metrics: dict[str, float], cfg: RunConfig) -> str:
    if (cut_off := metrics.get("rollout/truncated", 0)) > 0.5:
        return (
            f"In the last, {cut_off:.0%} of the completions were cut off: "
            f"raise rollout.max_new_tokens from {cfg.rollout.max_new_tokens}."
        )
    return (
        f"In the last, each prompt's samples all had one reward, {metrics['reward/mean']:.3g} in the mean. "
        "The task may be too hard or too easy, or the reward may not read the answers: see samples.jsonl."
    )
