"""Groups of episodes, and their view as a batch with columns."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from padless.batch import Batch, Episode
from padless.losses import equal_groups


@dataclass(frozen=True)
class Rollout:
    groups: list[list[Episode]]

    @cached_property
    def episodes(self) -> list[Episode]:  # [N]
        return [episode for group in self.groups for episode in group]

    @cached_property
    def batch(self) -> Batch:
        return Batch.of(self.groups)

    @cached_property
    def logprobs(self) -> Tensor:  # [N, R]
        return self.batch.column(episode.logprobs for episode in self.episodes)

    @cached_property
    def truncated(self) -> Tensor:  # [N]
        return torch.tensor([episode.truncated for episode in self.episodes])

    @cached_property
    def longest_turns(self) -> Tensor:  # [N] in tokens
        return torch.tensor([max(episode.turn_lengths, default=0) for episode in self.episodes])

    def by_source(self) -> dict[str, "Rollout"]:
        groups: dict[str, list[list[Episode]]] = {}
        for group in self.groups:
            groups.setdefault(group[0].source, []).append(group)
        return {source: Rollout(own) for source, own in groups.items()}

    def loss_mask(self, mask_truncated: bool) -> Tensor:  # [N, R]
        """Call it after `run.reward`: it leaves out the episodes that have no score."""
        left_out = self.batch.left_out | (self.truncated & mask_truncated)
        return self.batch.loss_mask & ~left_out[:, None]


def resample(
    rollout: Rollout, rewards: Tensor, draw: Callable[[], tuple[Rollout, Tensor]], rounds: int
) -> tuple[Rollout, Tensor]:
    """DAPO's dynamic sampling. A group with equal rewards, or none, stays only if no draw can replace it."""
    groups, rewards = list(rollout.groups), rewards.clone()
    for _ in range(rounds):
        if not (places := equal_groups(rewards).nonzero()[:, 0].tolist()):
            break
        fresh, fresh_rewards = draw()
        for place, useful in zip(places, (~equal_groups(fresh_rewards)).nonzero()[:, 0].tolist()):
            groups[place], rewards[place] = fresh.groups[useful], fresh_rewards[useful]
    return Rollout(groups), rewards
