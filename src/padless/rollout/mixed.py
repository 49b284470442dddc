"""The rewards of a rollout whose examples come from several sources."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from padless.losses.sums import Mean, add_up
from padless.rollout.rollout import Rollout
from padless.rollout.scoring import ScoredRollout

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
        return add_up(figures.values()) | {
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
