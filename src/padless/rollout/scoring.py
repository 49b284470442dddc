"""Computes the rewards of a batch of episodes, and the metrics and samples to log.

An episode is scored on the rank that generated it. But if a reward function takes a batch, as in TRL, all
episodes of a prompt are scored together, on the rank of the first one.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from math import comb, fsum, isnan, nan
from typing import Any

import numpy as np
import torch
from torch import Tensor

from padless.batch import Completion, Episode
from padless.chat.call_tree import drop_repeats
from padless.chat.transcript import prompt_with_images
from padless.errors import UserError
from padless.losses.reduction import Mean, sum_metrics
from padless.parallel.ranks import Ranks
from padless.rewards.combined import Rewards, Score
from padless.rollout.missing_scores import apply_forfeits, drop_missing
from padless.rollout.rollout import Rollout

# The metrics that are also logged for each dataset of a mix, as `mix/<dataset>/<name>`.
PER_SOURCE_METRICS = {
    "reward": "reward/mean",
    "length": "rollout/length",
    "truncated": "rollout/truncated",
    "equal_groups": "rollout/equal_groups",
    "unscored": "rollout/unscored",
    "dropped": "rollout/dropped",
    "failed": "rollout/failed",
}


class RewardFailed(UserError):
    """A reward function failed. All ranks raise this together, so that they can save a checkpoint."""


@dataclass(frozen=True)
class ScoredRollout:
    """A batch of episodes with its rewards, and the metrics and samples to log for it."""

    rollout: Rollout
    totals: list[float]  # [N] each episode's reward: NaN if it has no score, and 0 if no reward is configured
    metrics: dict[str, Mean]
    samples: list[dict[str, Any]]  # [N] on the main rank, and empty on the others

    @property
    def rewards(self) -> Tensor:
        """The episodes' rewards as `[prompts, samples per prompt]`."""
        return _by_group(self.totals, self.rollout)

    def samples_at(self, step: int, **origin: str) -> list[dict[str, Any]]:
        """Return the samples as log records that start with `step` and any non-empty keyword arguments."""
        header = {"step": step} | {key: name for key, name in origin.items() if name}
        return [header | sample for sample in self.samples]


def score_rollout(
    rollout: Rollout,
    rewards: Rewards,
    ranks: Ranks,
    steps_done: int,
    has_environment: bool,
    forfeit: bool = True,
    held_out: bool = False,
    turn_discount: float | None = None,
) -> ScoredRollout:
    """Score one dataset's episodes, and give every rank all the rewards. All ranks must call it.

    `steps_done` counts the training steps so far. With `forfeit`, an environment's episodes that hit a token
    limit get the lowest reward. With `held_out`, the metrics are named `eval/...`. With a `turn_discount`,
    `rollout/equal_groups` compares episodes turn by turn.
    """
    episodes = rollout.episodes
    scoring_ranks = [
        group[0].rank if rewards.sees_groups else episode.rank
        for group in rollout.groups
        for episode in group
    ]
    completions = _local_completions(episodes, scoring_ranks, ranks)
    to_score = {n: completion for n, completion in completions.items() if not episodes[n].is_void}
    try:
        scores, failure = rewards(list(to_score.values()), ranks.wants_to_stop, steps_done), None
    except UserError as error:
        scores, failure = [], error
    ranks.stop_if_asked()
    reports = ranks.gather((failure and str(failure), sum_metrics(map(_numeric_parts, scores))))
    if messages := [message for message, _ in reports if message]:
        raise RewardFailed(messages[0]) from failure

    local_scores = dict.fromkeys(completions, Score(None, {})) | dict(zip(to_score, scores))
    local_totals = np.array([nan if score.total is None else score.total for score in local_scores.values()])
    totals_by_rank = [iter(array.tolist()) for array in ranks.gather_arrays(local_totals)]
    totals = [next(totals_by_rank[rank]) for rank in scoring_ranks]
    if has_environment and forfeit:
        totals = apply_forfeits(totals, episodes)

    has_reward = bool(rewards.weights)
    local_samples = [
        _build_sample(episodes[n], completions[n], score, totals[n] if has_reward else nan)
        for n, score in local_scores.items()
    ]
    samples_by_rank: list[Iterator[dict[str, Any]]] = list(map(iter, ranks.gather_on_main(local_samples)))
    samples = [next(samples_by_rank[rank]) for rank in scoring_ranks] if samples_by_rank else []

    parts = sum_metrics(rank_parts for _, rank_parts in reports)
    if held_out:
        metrics = _held_out_metrics(rollout, totals, parts, rewards, has_environment)
    else:
        metrics = _training_metrics(rollout, totals, parts, has_reward, has_environment, steps_done)
        if has_reward and len(rollout.groups[0]) > 1:
            by_group = _by_group(totals, rollout)
            is_equal = rollout.equal_groups(by_group, turn_discount)
            metrics["rollout/equal_groups"] = Mean.of(is_equal, ~by_group.isnan().all(-1))
    # A mean over nothing is not logged, since it would read as 0.
    metrics = {name: mean for name, mean in metrics.items() if mean.count}
    return ScoredRollout(rollout, totals, metrics, samples)


def merge_sources(rollout: Rollout, by_source: dict[str, ScoredRollout]) -> ScoredRollout:
    """Merge the separately scored datasets of a mix into one result, in the episodes' original order.

    Each metric is a mean over the episodes that have it. A run with one dataset has one entry, named "".
    """
    metrics = sum_metrics(scored.metrics for scored in by_source.values())
    totals, samples = {}, {}
    for source, scored in by_source.items():
        totals[source], samples[source] = iter(scored.totals), iter(scored.samples)
        if source:
            samples[source] = iter([{"source": source} | sample for sample in scored.samples])
            for name, key in PER_SOURCE_METRICS.items():
                if key in scored.metrics:
                    metrics[f"mix/{source}/{name}"] = scored.metrics[key]
    sources = [episode.source for episode in rollout.episodes]
    has_samples = any(scored.samples for scored in by_source.values())  # only the main rank has
    merged_samples = [next(samples[source]) for source in sources] if has_samples else []
    return ScoredRollout(rollout, [next(totals[source]) for source in sources], metrics, merged_samples)


def _local_completions(
    episodes: list[Episode], scoring_ranks: list[int], ranks: Ranks
) -> dict[int, Completion]:
    """Return the completions that this rank scores, by their index in the batch. All ranks must call it.

    If a reward function scores all of a prompt's completions together, those that other ranks generated are
    fetched from them.
    """
    completions = {n: episode.completion for n, episode in enumerate(episodes) if episode.completion}
    if any(episode.rank != rank for episode, rank in zip(episodes, scoring_ranks)):
        outgoing = [
            (n, replace(completion, environment=None))
            for n, completion in completions.items()
            if scoring_ranks[n] != ranks.rank
        ]
        completions |= dict(chain.from_iterable(ranks.gather(outgoing)))
    return {n: completions[n] for n, rank in enumerate(scoring_ranks) if rank == ranks.rank}


def _numeric_parts(score: Score) -> dict[str, Mean]:
    """Return each reward's value, and each other number that a reward function reported."""
    values = score.parts | score.extra
    return {name: Mean(value, 1) for name, value in values.items() if isinstance(value, int | float)}


def _build_sample(episode: Episode, completion: Completion, score: Score, total: float) -> dict[str, Any]:
    sample = {
        "index": completion.example.index,
        "prompt": prompt_with_images(completion.example),
        "completion": completion.text,
        "answer": completion.example.row.get("answer"),
        "truncated": completion.truncated,
        "reward": None if isnan(total) else total,
        "parts": score.parts,
    }
    if episode.versions:
        sample["versions"] = episode.versions
    if completion.error:
        sample["error"] = completion.error
    if score.extra:
        sample["extra"] = score.extra
    if completion.messages is not None:
        sample |= {
            "turns": len(completion.turns),
            "end": episode.end,
            "tool_calls": episode.tool_calls,
            "tool_errors": episode.tool_errors,
            "messages": completion.messages,
        }
    if completion.calls:
        sample["calls"] = drop_repeats(completion.calls)
    if completion.tools:
        sample["tools"] = completion.tools
    return sample


def _training_metrics(
    rollout: Rollout,
    totals: list[float],
    parts: dict[str, Mean],
    has_reward: bool,
    has_environment: bool,
    steps_done: int,
) -> dict[str, Mean]:
    metrics = {}
    if has_reward:
        metrics["reward/mean"] = _mean(drop_missing(totals))
    if has_environment:
        metrics["time/environment"] = _mean([e.seconds for e in rollout.episodes if e.end != "failed"])
    if versions := [version for episode in rollout.episodes for version in episode.versions]:
        metrics["rollout/staleness"] = _mean([steps_done - version for version in versions])
    metrics |= {f"reward/{name}": mean for name, mean in parts.items()}
    for name, mean in _episode_metrics(rollout, totals, has_reward, has_environment).items():
        metrics[f"env/{name}" if name.startswith("tool_") else f"rollout/{name}"] = mean
    return metrics


def _held_out_metrics(
    rollout: Rollout, totals: list[float], parts: dict[str, Mean], rewards: Rewards, has_environment: bool
) -> dict[str, Mean]:
    metrics, has_reward, group_size = {}, bool(rewards.weights), len(rollout.groups[0])
    if has_reward:
        metrics["reward"] = _mean(drop_missing(totals))
    if has_reward and group_size > 1:
        by_group = _by_group(totals, rollout)
        # An agent that always returns None leaves the scoring to the other rewards.
        weights = [weight for name, weight in rewards.weights.items() if name != "env" or name in parts]
        full_marks = sum(max(weight, 0) for weight in weights)
        num_scored = (~by_group.isnan()).sum(-1).tolist()
        num_passed = (by_group >= full_marks - 1e-6).sum(-1).tolist()
        for k in sorted({group_size, *(2**power for power in range(group_size.bit_length()))}):
            metrics[f"pass@{k}"] = _mean([_pass_at_k(k, n, c) for n, c in zip(num_scored, num_passed) if n])
    metrics |= {f"reward_{name}": mean for name, mean in parts.items()}
    metrics |= _episode_metrics(rollout, totals, has_reward, has_environment)
    return {f"eval/{name}": mean for name, mean in metrics.items()}


def _episode_metrics(
    rollout: Rollout, totals: list[float], has_reward: bool, has_environment: bool
) -> dict[str, Mean]:
    """Return the episode metrics that both training and evaluation log, such as length and entropy.

    Episodes that failed, or whose prompt was too long, count only in the `failed` or `dropped` metric.
    """
    total_by_episode = {e: total for e, total in zip(rollout.episodes, totals) if not e.is_void}
    episodes = list(total_by_episode)
    length = _mean([len(episode.logprobs) for episode in episodes])
    metrics = {"length": length, "truncated": _mean([episode.truncated for episode in episodes])}
    if has_reward:
        metrics["unscored"] = _mean(list(map(isnan, total_by_episode.values())))
    entropy = sum(episode.entropy for episode in episodes)
    if not isnan(entropy):
        metrics["entropy"] = Mean(entropy, length.total)
    if has_environment:
        for end in ("dropped", "failed"):
            metrics[end] = _mean([episode.end == end for episode in rollout.episodes])
        metrics["turns"] = _mean([len(episode.turn_lengths) for episode in episodes])
        for end in ("cut_off", "out_of_turns", "out_of_room"):
            metrics[end] = _mean([episode.end == end for episode in episodes])
        metrics["tool_calls"] = _mean([episode.tool_calls for episode in episodes])
        metrics["tool_errors"] = _mean([episode.tool_errors for episode in episodes])
    return metrics


def _pass_at_k(k: int, num_samples: int, num_passed: int) -> float:
    """Return the chance that k samples (or all, if fewer), drawn without replacement, include a pass."""
    k = min(k, num_samples)
    return 1 - comb(num_samples - num_passed, k) / comb(num_samples, k)


def _by_group(totals: list[float], rollout: Rollout) -> Tensor:  # [groups, samples]
    return torch.tensor(totals).view(len(rollout.groups), -1)


def _mean(values: list[Any]) -> Mean:
    return Mean(fsum(values), len(values))
