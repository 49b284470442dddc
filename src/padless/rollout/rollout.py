"""Generated groups, and their view as a batch with columns."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from padless.batch import Batch, Completion, Sequence
from padless.losses import equal_groups


class Sample(NamedTuple):
    completion: Completion
    logprobs: list[float]  # of each token, as the decoder saw it
    entropy: float  # summed over the tokens


@dataclass(frozen=True)
class Rollout:
    groups: list[list[Sample]]

    @cached_property
    def samples(self) -> list[Sample]:
        return [sample for group in self.groups for sample in group]

    @cached_property
    def batch(self) -> Batch:
        return Batch.of([_sequence(sample.completion) for sample in group] for group in self.groups)

    @cached_property
    def logprobs(self) -> Tensor:  # [N, R]
        return self.batch.column(sample.logprobs for sample in self.samples)

    @cached_property
    def truncated(self) -> Tensor:  # [N]
        return torch.tensor([sample.completion.truncated for sample in self.samples])

    def loss_mask(self, mask_truncated: bool) -> Tensor:  # [N, R]
        return self.batch.loss_mask & ~self.truncated[:, None] if mask_truncated else self.batch.loss_mask


def _sequence(completion: Completion) -> Sequence:
    prompt = completion.example.sequences[0].tokens
    return Sequence(np.concatenate([prompt, np.array(completion.ids, dtype=np.int32)]), len(prompt))


def resample(
    rollout: Rollout, rewards: Tensor, draw: Callable[[], tuple[Rollout, Tensor]], rounds: int
) -> tuple[Rollout, Tensor]:
    """DAPO's dynamic sampling. A group with equal rewards stays only if `rounds` draws cannot replace it."""
    groups, rewards = list(rollout.groups), rewards.clone()
    for _ in range(rounds):
        if not (places := equal_groups(rewards).nonzero()[:, 0].tolist()):
            break
        fresh, fresh_rewards = draw()
        for place, useful in zip(places, (~equal_groups(fresh_rewards)).nonzero()[:, 0].tolist()):
            groups[place], rewards[place] = fresh.groups[useful], fresh_rewards[useful]
    return Rollout(groups), rewards
