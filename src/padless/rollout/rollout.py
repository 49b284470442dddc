"""`Rollout`, which presents a batch of sampled episodes as tensors, and DAPO's dynamic sampling."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from padless.batch import Batch, Episode
from padless.losses import equal_groups


@dataclass(frozen=True)
class Rollout:
    """The episodes that were sampled for some examples. Every rank holds all of them.

    `groups` has a list of episodes for each example, and all the lists have the same length. In the shapes
    below, N is the number of episodes, group after group. R is the most tokens that any episode sampled, over
    all of its turns. Tensors are on the CPU, and those of shape `[N, R]` are padded on the left.
    """

    groups: list[list[Episode]]

    @cached_property
    def episodes(self) -> list[Episode]:
        """All episodes as a flat list, with those of each prompt next to each other."""
        return [episode for group in self.groups for episode in group]

    @cached_property
    def batch(self) -> Batch:
        """The episodes as a training batch, with one row for each episode."""
        return Batch.of(self.groups)

    @cached_property
    def logprobs(self) -> Tensor:
        """`[episodes, tokens]`: each sampled token's log-prob as the engine reported it, and 0 in padding."""
        return self.batch.column(episode.logprobs for episode in self.episodes)

    @cached_property
    def truncated(self) -> Tensor:
        """`[episodes]`, bool: whether each episode hit a token or turn limit, or was dropped as too long."""
        return torch.tensor([episode.truncated for episode in self.episodes])

    @cached_property
    def longest_turns(self) -> Tensor:
        """`[episodes]`: the token count of each episode's longest reply."""
        return torch.tensor([max(episode.turn_lengths, default=0) for episode in self.episodes])

    def by_source(self) -> dict[str, "Rollout"]:
        """Split the episodes by the dataset that each example came from. A lone dataset has the name ""."""
        groups: dict[str, list[list[Episode]]] = {}
        for group in self.groups:
            groups.setdefault(group[0].source, []).append(group)
        return {source: Rollout(source_groups) for source, source_groups in groups.items()}

    def loss_mask(self, mask_truncated: bool) -> Tensor:
        """Return `[episodes, tokens]`, bool: the sampled tokens to train on.

        Episodes without a score are masked out, so call this after `run.reward`. With `mask_truncated`,
        truncated episodes are masked out too.
        """
        left_out = self.batch.left_out | (self.truncated & mask_truncated)
        return self.batch.loss_mask & ~left_out[:, None]


def resample(
    rollout: Rollout, rewards: Tensor, draw: Callable[[], tuple[Rollout, Tensor]], rounds: int
) -> tuple[Rollout, Tensor]:
    """Replace the groups whose rewards are all equal or missing, as in DAPO's dynamic sampling.

    `rewards` is `[groups, samples]`. `draw()` generates and scores a batch of episodes for new prompts, and
    is called at most `rounds` times. A group stays if no replacement is found for it. Returns a `Rollout` and
    rewards of the original shape.
    """
    groups, rewards = list(rollout.groups), rewards.clone()
    for _ in range(rounds):
        to_replace = equal_groups(rewards).nonzero()[:, 0].tolist()
        if not to_replace:
            break
        fresh, fresh_rewards = draw()
        replacements = (~equal_groups(fresh_rewards)).nonzero()[:, 0].tolist()
        for old, new in zip(to_replace, replacements):
            groups[old], rewards[old] = fresh.groups[new], fresh_rewards[new]
    return Rollout(groups), rewards
