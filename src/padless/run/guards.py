"""Whether a step of RL had anything to teach the policy."""

from padless.chat import ChatTokenizer
from padless.config import EngineConfig, RunConfig
from padless.errors import NoSignal, UnsuitableDefault, UserError
from padless.parallel.ranks import Ranks
from padless.rewards.reply import ReplyExtractor
from padless.rollout import Rollout
from padless.rollout.missing_scores import nothing_scored
from padless.run.state import TrainState
from padless.run.step import Step


def has_signal(metrics: dict[str, float], rewards: list[float]) -> bool:
    """A gradient alone is no sign of one: PPO's comes from its critic's noise too."""
    tied = metrics.get("rollout/equal_groups") == 1 or len(set(rewards)) == 1 < len(rewards)
    return not (tied or nothing_scored(metrics, "rollout")) and metrics.get("train/grad_norm") != 0


def stop_without_signal(progress: TrainState, cfg: RunConfig, last_step: int) -> None:
    if (
        _has_had_none(progress, cfg)
        and (cfg.train.max_steps_without_signal or 0) <= progress.step < last_step
    ):
        raise NoSignal(
            f"{progress.step} steps have given the policy no learning signal. {_why(progress.metrics, cfg)}"
        )


def stop_without_scores(unscored_steps: int, progress: TrainState, cfg: RunConfig, last_step: int) -> None:
    """For a reward that worked and then stops grading, as a judge does whose server has gone."""
    if unscored_steps == cfg.train.max_steps_without_signal and progress.step < last_step:
        raise UserError(
            f"No sample has had a score for {unscored_steps} steps, which train.max_steps_without_signal "
            f"limits. {_why(progress.metrics, cfg)}"
        )


def warning_without_signal(progress: TrainState, cfg: RunConfig) -> str | None:
    """For the end of a run that was too short to be stopped."""
    if not _has_had_none(progress, cfg):
        return None
    return f"No step gave the policy a learning signal. {_why(progress.metrics, cfg)}"


def _has_had_none(progress: TrainState, cfg: RunConfig) -> bool:
    rewarded = "reward/mean" in progress.metrics or nothing_scored(progress.metrics, "rollout")
    return bool(cfg.train.max_steps_without_signal) and rewarded and not progress.had_signal


def _why(metrics: dict[str, float], cfg: RunConfig) -> str:
    if (share := metrics.get("rollout/dropped", 0)) > 0.5:
        return f"In the last step, {share:.0%} of the tasks were dropped as too long: raise data.max_length."
    if (share := metrics.get("rollout/unscored", 0)) > 0.5:
        return (
            f"In the last step, {share:.0%} of the samples had no score: every reward returned None, "
            "or the row has no answer. See samples.jsonl."
        )
    turns = "their source's env.max_turns" if cfg.data.sources else f"env.max_turns={cfg.env.max_turns}"
    room = f"data.max_length={cfg.data.max_length}"
    if cfg.rollout.forfeit:
        room += ". All of those get the same, lowest reward: raise the limit, or set rollout.forfeit=false"
    for end, limit in (("turns", turns), ("room", room)):
        if (share := metrics.get(f"rollout/out_of_{end}", 0)) > 0.5:
            return f"In the last step, {share:.0%} of the episodes ran out of {end}, at {limit}."
    if (cut_off := metrics.get("rollout/cut_off", metrics.get("rollout/truncated", 0))) > 0.5:
        return (
            f"In the last step, {cut_off:.0%} of the completions were cut off: "
            f"raise rollout.max_new_tokens from {cfg.rollout.max_new_tokens}."
        )
    return (
        f"In the last step, each prompt's samples had equal rewards (mean {metrics['reward/mean']:.3g}). "
        "The task may be too hard or too easy, or the reward may not read the answers: see samples.jsonl."
    )


# MERGED: Stops a run whose default limit on new tokens is too low for a reasoning model.


def require_room_to_reason(rollout: Rollout, chat: ChatTokenizer, limit: int, ranks: Ranks) -> None:
    """Collective. A reply that is cut off in its reasoning has no answer, so rewards would measure length."""
    wrapper, episodes = ReplyExtractor(chat), rollout.episodes
    cut_off = [each.completion for each in episodes if each.completion and each.end == "cut_off"]
    own = sum(bool(each.text.strip()) and not wrapper.reply(each).strip() for each in cut_off)
    if (share := sum(ranks.gather(own)) / len(episodes)) > 0.5:
        raise UnsuitableDefault(
            f"{share:.0%} of the replies were still reasoning when they reached the default limit of "
            f"{limit:,} tokens, so they have no answer to reward. Start again with a higher data.max_length "
            f"and rollout.max_new_tokens, or keep this limit with rollout.max_new_tokens={limit}."
        )


def require_playing(step: Step, cfg: EngineConfig) -> None:
    if cfg.max_staleness and not step.has_played:
        raise UserError(
            "engine.max_staleness needs a recipe that takes its episodes from `run.rollout(step)`, as "
            "grpo.py does. `run.generator.generate` cannot run ahead."
        )


def why_off_policy(step: Step, cfg: EngineConfig, max_gap: float, metrics: dict[str, float]) -> str | None:
    """Of an update. On stale samples the gap holds the policy's own change too."""
    figures, gap = step.metrics(), metrics.get("logprob_gap", 0)
    if gap <= max_gap or figures.get("rollout/staleness", cfg.max_staleness):
        return None
    return (
        f"rollout/logprob_gap is {gap:.2g} in step {step.number}, so vLLM does not sample from the trainer's "
        f"model, and the update was not applied. Start it with `padless serve`. The limit is "
        f"engine.max_logprob_gap={max_gap:g}."
    )
