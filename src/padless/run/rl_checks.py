"""Stops an RL run that cannot learn, and says why: equal rewards, no scores, or the wrong model on vLLM."""

from itertools import chain

import numpy as np

from padless.batch import Episode
from padless.chat.tokenizer import ChatTokenizer
from padless.config import EngineConfig, RunConfig
from padless.errors import NoSignal, UnsuitableDefault, UserError
from padless.parallel.ranks import Ranks
from padless.rewards.reply import ReplyExtractor
from padless.rollout import Rollout
from padless.rollout.missing_scores import nothing_scored
from padless.run.state import TrainState
from padless.run.step import Step


def has_signal(metrics: dict[str, float], step: Step) -> bool:
    """Return whether a step had a learning signal: rewards that differ, and a nonzero gradient.

    A nonzero gradient alone is not enough, because PPO also gets one from the noise in its critic.
    """
    groups = [[_credited_rewards(*scored) for scored in group] for group in step.scored_groups]
    rewards = list(chain(*groups))
    all_equal = len(rewards) > 1 and len(set(rewards)) == 1
    equal_in_groups = metrics.get("rollout/equal_groups") == 1 and all(len(set(g)) < 2 for g in groups)
    if all_equal or equal_in_groups or nothing_scored(metrics, "rollout"):
        return False
    return metrics.get("train/grad_norm") != 0


def _credited_rewards(episode: Episode, total: float) -> tuple[float, ...]:
    """Return the episode's total reward, followed by its turns' rewards if the recipe tells them apart."""
    return total, *np.trim_zeros(episode.turn_rewards if episode.turns_are_credited else (), "b")


def require_signal(state: TrainState, cfg: RunConfig, unscored_steps: int, has_other_loss: bool) -> None:
    """Raise if the policy has had nothing to learn from for `train.max_steps_without_signal` steps.

    That is so if the rewards have never differed within a group, or if a reward has stopped returning scores,
    as when an LLM judge's server is down. `unscored_steps` counts the latest steps in a row in which no
    sample had a score. With `has_other_loss`, equal rewards are no reason to stop: SFT or an entropy bonus
    may be there to lead the policy to its first rewards.
    """
    limit = cfg.train.max_steps_without_signal
    if limit and state.step >= limit and _never_had_signal(state) and not has_other_loss:
        cause = _explain_no_signal(state.metrics, cfg)
        raise NoSignal(f"{state.step} steps have given the policy no learning signal. {cause}")
    if unscored_steps == limit:
        raise UserError(
            f"No sample has had a score for {unscored_steps} steps, the limit that "
            f"train.max_steps_without_signal sets. {_explain_no_signal(state.metrics, cfg)}"
        )


def no_signal_warning(state: TrainState, cfg: RunConfig, has_other_loss: bool) -> str | None:
    """Return a warning if no step's rewards have given a learning signal, for a run that was not stopped."""
    if not (cfg.train.max_steps_without_signal and _never_had_signal(state)):
        return None
    cause = _explain_no_signal(state.metrics, cfg)
    if has_other_loss:
        return f"So far the policy has learnt only from its entropy or added loss, not from rewards. {cause}"
    return f"No step gave the policy a learning signal. {cause}"


def _never_had_signal(state: TrainState) -> bool:
    uses_rewards = "reward/mean" in state.metrics or nothing_scored(state.metrics, "rollout")
    return uses_rewards and not state.had_signal


def _explain_no_signal(metrics: dict[str, float], cfg: RunConfig) -> str:
    """Name the likeliest reason why the last step's rewards were equal or missing, and the remedy."""
    if (share := metrics.get("rollout/dropped", 0)) > 0.5:
        return f"In the last step, {share:.0%} of the prompts were too long to use: raise data.max_length."
    if (share := metrics.get("rollout/failed", 0)) > 0.5:
        return f"In the last step, {share:.0%} of the episodes failed: see `error` in samples.jsonl."
    if (share := metrics.get("rollout/unscored", 0)) > 0.5:
        return (
            f"In the last step, {share:.0%} of the samples had no score: every reward returned None, "
            "or the row has no answer. See samples.jsonl."
        )
    if (share := metrics.get("rollout/out_of_turns", 0)) > 0.5:
        limit = "their source's env.max_turns" if cfg.data.sources else f"env.max_turns={cfg.env.max_turns}"
        return f"In the last step, {share:.0%} of the episodes ran out of turns, at {limit}."
    if (share := metrics.get("rollout/out_of_room", 0)) > 0.5:
        limit = f"data.max_length={cfg.data.max_length}"
        text = f"In the last step, {share:.0%} of the episodes ran out of tokens, at {limit}."
        if cfg.rollout.forfeit:
            text += (
                " All of those get the same, lowest reward: raise the limit, or set rollout.forfeit=false."
            )
        return text
    if (share := metrics.get("rollout/cut_off", metrics.get("rollout/truncated", 0))) > 0.5:
        return (
            f"In the last step, {share:.0%} of the completions were cut off: "
            f"raise rollout.max_new_tokens from {cfg.rollout.max_new_tokens}."
        )
    if "reward/mean" not in metrics:
        return "In the last step, each episode failed, was too long or had no score: see samples.jsonl."
    return (
        f"In the last step, each prompt's samples had equal rewards (mean {metrics['reward/mean']:.3g}). "
        "The task may be too hard or too easy, or the reward may not read the answers: see samples.jsonl."
    )


def require_room_to_reason(rollout: Rollout, chat: ChatTokenizer, max_new_tokens: int, ranks: Ranks) -> None:
    """Raise if most completions are cut off inside their reasoning. All ranks must call it.

    Such completions have no answer, so their rewards would only measure their length.
    """
    extractor, episodes = ReplyExtractor(chat), rollout.episodes
    cut_off = [episode.completion for episode in episodes if episode.completion and episode.end == "cut_off"]
    unanswered = [c for c in cut_off if c.text.strip() and not extractor.reply(c).strip()]
    share = sum(ranks.gather(len(unanswered))) / len(episodes)
    if share > 0.5:
        raise UnsuitableDefault(
            f"{share:.0%} of the replies were still reasoning when they reached the default limit of "
            f"{max_new_tokens:,} tokens, so they have no answer to reward. Start again with a higher "
            "data.max_length and rollout.max_new_tokens, or keep this limit with "
            f"rollout.max_new_tokens={max_new_tokens}."
        )


def require_prefetched_rollout(step: Step, cfg: EngineConfig) -> None:
    """Raise if `engine.max_staleness` is set, but the recipe generates in a way that ignores it."""
    if cfg.max_staleness and not step.has_rollout:
        raise UserError(
            "engine.max_staleness needs a recipe that takes its episodes from `run.rollout(step)`, as "
            "grpo.py does. `run.generator.generate` cannot start a later step's rollout early."
        )


def why_off_policy(step: Step, cfg: EngineConfig, max_gap: float, metrics: dict[str, float]) -> str | None:
    """Return an error message if vLLM's log-probs are too far from the policy's to train on, or else None.

    Samples from older weights (`engine.max_staleness`) never give an error, because their log-prob difference
    also includes how far the policy has moved since.
    """
    gap = metrics.get("logprob_gap", 0)
    if gap <= max_gap or step.metrics().get("rollout/staleness", cfg.max_staleness):
        return None
    return (
        f"rollout/logprob_gap is {gap:.2g} in step {step.number}, so vLLM does not sample from the trainer's "
        f"model, and the update was not applied. Start it with `padless serve`. The limit is "
        f"engine.max_logprob_gap={max_gap:g}."
    )
