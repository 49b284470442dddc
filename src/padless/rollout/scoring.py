"""A rollout's rewards, computed where each episode was played, and the figures and samples for the log."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from math import comb, fsum, isnan, nan
from typing import Any

import numpy as np
import torch
from torch import Tensor

from padless.batch import Completion, Episode
from padless.errors import UserError
from padless.losses.advantages import equal_groups
from padless.losses.sums import Mean, sum_metrics
from padless.parallel.ranks import Ranks
from padless.rewards.combined import Rewards, Score
from padless.rollout.missing_scores import apply_forfeits, drop_missing
from padless.rollout.rollout import Rollout


class RewardFailed(UserError):
    """Raised on all ranks together, so that they can save the steps before it."""


@dataclass(frozen=True)
class ScoredRollout:
    rollout: Rollout
    totals: list[float]  # [N] NaN where an episode has no score
    parts: dict[str, Mean]  # each reward's, and each other number that a function reported
    samples: list[dict[str, Any]]  # [N] on the main rank, and empty on the others
    has_reward: bool  # without one, the totals are zeros and are not reported
    has_environment: bool
    steps_done: int

    @classmethod
    def of(
        cls,
        rollout: Rollout,
        rewards: Rewards,
        ranks: Ranks,
        steps_done: int,
        has_environment: bool,
        forfeit: bool = True,
    ) -> "ScoredRollout":
        """Collective. `steps_done` have made the weights that played. `forfeit` is `rollout.forfeit`."""
        scorers = [
            (group[0] if rewards.sees_groups else each).rank for group in rollout.groups for each in group
        ]
        episodes = rollout.episodes
        own = _completions_to_score(episodes, scorers, ranks)
        played = {number: each for number, each in own.items() if episodes[number].end != "dropped"}
        try:
            scores, failure = rewards(list(played.values()), ranks.wants_to_stop, steps_done), None
        except UserError as error:
            scores, failure = [], error
        ranks.stop_if_asked()
        reports = ranks.gather((failure and str(failure), sum_metrics(map(_numbers_of, scores))))
        if messages := [message for message, _ in reports if message]:
            raise RewardFailed(messages[0]) from failure

        by_number = dict.fromkeys(own, Score(None, {})) | dict(zip(played, scores))
        own_totals = np.array([nan if each.total is None else each.total for each in by_number.values()])
        of_ranks = [iter(each.tolist()) for each in ranks.gather_arrays(own_totals)]
        totals = [next(of_ranks[rank]) for rank in scorers]
        if has_environment and forfeit:
            totals = apply_forfeits(totals, episodes)
        samples = [_sample(episodes[n], own[n], score, totals[n]) for n, score in by_number.items()]
        shares: list[Iterator[dict[str, Any]]] = list(map(iter, ranks.gather_on_main(samples)))
        return cls(
            rollout,
            totals,
            sum_metrics(parts for _, parts in reports),
            [next(shares[rank]) for rank in scorers] if shares else [],
            bool(rewards.weights),
            has_environment,
            steps_done,
        )

    @property
    def rewards(self) -> Tensor:  # [groups, samples]
        return torch.tensor(self.totals).view(len(self.rollout.groups), -1)

    def training_figures(self) -> dict[str, Mean]:
        figures = {"reward/mean": _mean(drop_missing(self.totals))} if self.has_reward else {}
        if self.has_reward and len(self.rollout.groups[0]) > 1:
            figures["rollout/equal_groups"] = Mean.of(
                equal_groups(self.rewards), ~self.rewards.isnan().all(-1)
            )
        if self.has_environment:
            figures["time/environment"] = _mean([episode.seconds for episode in self.rollout.episodes])
        if versions := [version for episode in self.rollout.episodes for version in episode.versions]:
            figures["rollout/staleness"] = _mean([self.steps_done - version for version in versions])
        return _defined(figures | self._means("reward/", "rollout/", "env/"))

    def held_out_figures(self, full_marks: float) -> dict[str, float]:
        figures = {"eval/reward": _mean(drop_missing(self.totals))} if self.has_reward else {}
        samples = len(self.rollout.groups[0])
        if self.has_reward and samples > 1:
            scored = (~self.rewards.isnan()).sum(-1).tolist()
            passes = (self.rewards >= full_marks - 1e-6).sum(-1).tolist()
            for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
                figures[f"eval/pass@{k}"] = _mean([_pass_at(k, n, c) for n, c in zip(scored, passes) if n])
        figures |= self._means("eval/reward_", "eval/", "eval/")
        return {name: float(mean) for name, mean in _defined(figures).items()}

    def samples_at(self, step: int, **origin: str) -> list[dict[str, Any]]:
        """`origin` is their source or their set, if that has a name."""
        start = {"step": step} | {key: name for key, name in origin.items() if name}
        unrewarded = {} if self.has_reward else {"reward": None}
        return [start | sample | unrewarded for sample in self.samples]

    def _means(self, of_rewards: str, of_episodes: str, of_tools: str) -> dict[str, Mean]:
        totals = {e: total for e, total in zip(self.rollout.episodes, self.totals) if e.end != "dropped"}
        episodes = list(totals)
        length = _mean([len(episode.logprobs) for episode in episodes])
        means = {of_rewards + name: mean for name, mean in self.parts.items()} | {
            f"{of_episodes}length": length,
            f"{of_episodes}truncated": _mean([episode.truncated for episode in episodes]),
        }
        if self.has_reward:
            means[f"{of_episodes}unscored"] = _mean(list(map(isnan, totals.values())))
        if not isnan(entropy := sum(episode.entropy for episode in episodes)):
            means[f"{of_episodes}entropy"] = Mean(entropy, length.total)
        if self.has_environment:
            means[f"{of_episodes}dropped"] = _mean([each.end == "dropped" for each in self.rollout.episodes])
            means[f"{of_episodes}turns"] = _mean([len(episode.turn_lengths) for episode in episodes])
            for end in ("cut_off", "out_of_turns", "out_of_room"):
                means[of_episodes + end] = _mean([episode.end == end for episode in episodes])
            for name in ("tool_calls", "tool_errors"):
                means[of_tools + name] = _mean([getattr(episode, name) for episode in episodes])
        return means


def _completions_to_score(episodes: list[Episode], scorers: list[int], ranks: Ranks) -> dict[int, Completion]:
    """By their place in the rollout. A split group comes together for a reward that takes batches."""
    own = {number: episode.completion for number, episode in enumerate(episodes) if episode.completion}
    if any(episode.rank != scorer for episode, scorer in zip(episodes, scorers)):
        leaving = [
            (n, replace(each, environment=None)) for n, each in own.items() if scorers[n] != ranks.rank
        ]
        own |= dict(chain.from_iterable(ranks.gather(leaving)))
    return {number: own[number] for number, scorer in enumerate(scorers) if scorer == ranks.rank}


def _numbers_of(score: Score) -> dict[str, Mean]:
    values = score.parts | score.extra
    return {name: Mean(value, 1) for name, value in values.items() if isinstance(value, int | float)}


def _sample(episode: Episode, completion: Completion, score: Score, total: float) -> dict[str, Any]:
    sample = {
        "index": completion.example.index,
        "prompt": completion.example.prompt,
        "completion": completion.text,
        "answer": completion.example.row.get("answer"),
        "truncated": completion.truncated,
        "reward": None if isnan(total) else total,
        "parts": score.parts,
    }
    if episode.versions:
        sample["versions"] = episode.versions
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
    return sample


def _pass_at(k: int, samples: int, passes: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a pass. Fewer are all drawn."""
    k = min(k, samples)
    return 1 - comb(samples - passes, k) / comb(samples, k)


def _defined(figures: dict[str, Mean]) -> dict[str, Mean]:
    """A mean of nothing is not logged, since it would read as 0."""
    return {name: mean for name, mean in figures.items() if mean.count}


def _mean(values: list[Any]) -> Mean:
    return Mean(fsum(values), len(values))


# MERGED: The rewards of a rollout whose examples come from several sources.

# Also logged for each source, as `mix/<source>/<name>`.
OF_EACH_SOURCE = {
    "reward": "reward/mean",
    "length": "rollout/length",
    "truncated": "rollout/truncated",
    "equal_groups": "rollout/equal_groups",
    "unscored": "rollout/unscored",
    "dropped": "rollout/dropped",
}


@dataclass(frozen=True)
class MixedRollout:
    rollout: Rollout
    scored: dict[str, ScoredRollout]  # each source's groups. Data that is no mix has an empty name

    @cached_property
    def totals(self) -> list[float]:  # [N] NaN where an episode has no score
        return self._in_order({name: each.totals for name, each in self.scored.items()})

    @property
    def rewards(self) -> Tensor:  # [groups, samples]
        return torch.tensor(self.totals).view(len(self.rollout.groups), -1)

    def training_figures(self) -> dict[str, Mean]:
        """A figure is over the episodes that have it."""
        figures = {name: each.training_figures() for name, each in self.scored.items()}
        return sum_metrics(figures.values()) | {
            f"mix/{name}/{figure}": own[key]
            for name, own in figures.items()
            for figure, key in OF_EACH_SOURCE.items()
            if name and key in own
        }

    def samples_at(self, step: int) -> list[dict[str, Any]]:
        samples = {name: each.samples_at(step, source=name) for name, each in self.scored.items()}
        return self._in_order(samples) if any(samples.values()) else []

    def _in_order(self, by_source: dict[str, list[Any]]) -> list[Any]:
        values = {name: iter(own) for name, own in by_source.items()}
        return [next(values[episode.source]) for episode in self.rollout.episodes]
