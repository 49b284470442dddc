"""`Rollout`, which presents a batch of sampled episodes as tensors, and DAPO's dynamic sampling."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from padless.batch import Batch, Episode, Example
from padless.losses import equal_groups, turn_advantages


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

    @cached_property
    def turn_rewards(self) -> Tensor:
        """`[episodes, turns]`: the environment's reward for each turn, and 0 after an episode's last turn.

        The last turn's includes the reward from `get_reward`. Without an environment, they are all 0.
        """
        for episode in self.episodes:
            episode.turns_are_credited = True
        turns = max([1, *(len(episode.turn_lengths) for episode in self.episodes)])
        return torch.tensor(
            [[*e.turn_rewards, *[0.0] * (turns - len(e.turn_rewards))] for e in self.episodes]
        )

    def split_by_turn(self, rewards: Tensor) -> Tensor:
        """Divide each episode's reward among its turns, as a further dimension of `rewards`.

        Each turn gets the environment's reward for it. The last turn also gets the rest of the total, such as
        reward functions' scores and penalties. Later turns, and all turns of an unscored episode, are NaN.
        """
        last = torch.tensor([len(episode.turn_lengths) - 1 for episode in self.episodes])[:, None]
        turn, totals = torch.arange(self.turn_rewards.shape[1]), rewards.reshape(-1, 1)
        earlier = self.turn_rewards.double().where(turn < last, 0)
        split = earlier.where(turn < last, totals - earlier.sum(-1, keepdim=True)).float()
        return split.masked_fill((turn > last) | totals.isnan(), torch.nan).view(*rewards.shape, -1)

    def equal_groups(self, rewards: Tensor, turn_discount: float | None = None) -> Tensor:
        """Return `[groups]`, bool: the groups whose `[groups, samples]` rewards give no learning signal.

        Their rewards are all equal or missing. With a `turn_discount`, so are their returns at every turn.
        """
        if turn_discount is None:
            return equal_groups(rewards)
        return ~turn_advantages(self.split_by_turn(rewards), turn_discount).reshape(len(rewards), -1).any(-1)

    def examples(self, rows: Iterable[int]) -> list[Example]:
        """Return the examples that these rows of `batch` were sampled from, one for each group."""
        by_group = {self.batch.groups[row]: self.episodes[row].example for row in rows}
        return [example for example in by_group.values() if example]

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
    rollout: Rollout,
    rewards: Tensor,
    draw: Callable[[], tuple[Rollout, Tensor]],
    rounds: int,
    turn_discount: float | None = None,
) -> tuple[Rollout, Tensor]:
    """Replace the groups whose rewards are all equal or missing, as in DAPO's dynamic sampling.

    `rewards` is `[groups, samples]`. `draw()` generates and scores a batch of episodes for new prompts, and
    is called at most `rounds` times. A group stays if no replacement is found for it. Returns a `Rollout` and
    rewards of the original shape. With a `turn_discount`, a group is kept if its returns differ at any turn.
    """
    groups, rewards = list(rollout.groups), rewards.clone()
    for _ in range(rounds):
        to_replace = Rollout(groups).equal_groups(rewards, turn_discount).nonzero()[:, 0].tolist()
        if not to_replace:
            break
        fresh, fresh_rewards = draw()
        replacements = (~fresh.equal_groups(fresh_rewards, turn_discount)).nonzero()[:, 0].tolist()
        for old, new in zip(to_replace, replacements):
            groups[old], rewards[old] = fresh.groups[new], fresh_rewards[new]
    return Rollout(groups), rewards
