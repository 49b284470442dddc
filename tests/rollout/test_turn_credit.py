"""Credit for each turn of an episode: `loss.turn_discount`."""

from dataclasses import replace
from math import nan

import pytest
import torch

from padless.batch import Batch
from padless.losses import group_advantages, turn_advantages
from padless.rollout import Rollout, resample
from tests.building import episode, sequence


def played(*rewards):
    """Return an episode with a one-token turn for each reward."""
    return replace(episode(*(([1], [2]) for _ in rewards)), turn_rewards=rewards)


def advantages(group, totals, discount, scale_by_std=False):
    return turn_advantages(Rollout([group]).split_by_turn(torch.tensor([totals])), discount, scale_by_std)


def test_each_sampled_token_knows_its_turn_in_one_sequence_or_several():
    kept = episode(([1], [2, 3]), ([1, 2, 3, 4], [5]), ([1, 2, 3, 4, 5], [6, 7]))
    rewritten = episode(([1], [2]), ([1, 2, 9], [3]), ([8], [4, 5]))
    batch = Batch.of([[kept, rewritten, episode(), sequence([1], [2, 3]), sequence([1], [])]])
    assert batch.turn_index.tolist() == [[0, 0, 1, 2, 2], [0, 0, 1, 2, 2], [0] * 5, [0] * 5, [0] * 5]
    assert batch.turn_ends.tolist() == [[0, 1, 1, 0, 1], [0, 1, 1, 0, 1], [0] * 5, [0, 0, 0, 0, 1], [0] * 5]


def test_a_turn_is_compared_with_the_scored_episodes_that_reached_it():
    group = [played(1.0), played(0.0, 2.0), played(0.0, 0.0, 8.0), played(9.0, 9.0, 9.0), played()]
    # The second episode got 4 more from a reward function. The returns are [1], [3, 6] and [2, 4, 8].
    result = advantages(group, [1.0, 6.0, 8.0, nan, nan], discount=0.5)
    assert result.tolist() == [[-1, 0, 0], [1, 1, 0], [0, -1, 0], [0, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize("scale_by_std", [True, False])
def test_single_completions_get_the_usual_advantages(scale_by_std):
    totals = [0.1, nan, 0.7, 0.7]
    result = advantages([episode(([1], [2]))] * 4, totals, 0.5, scale_by_std)
    assert torch.equal(result[:, 0], group_advantages(torch.tensor([totals]), scale_by_std))


def test_the_rounding_of_a_total_is_no_signal():
    turns = [(first, 0.3) for first in (0.1, 17.3, 100.7, 64.9)]
    group, totals = [played(*rewards) for rewards in turns], [sum(rewards) for rewards in turns]
    assert Rollout([group]).split_by_turn(torch.tensor([totals]))[0, :, 1].unique().numel() > 1
    result = advantages(group, totals, 0.0, scale_by_std=True)
    assert result[:, 0].all() and not result[:, 1].any()


def test_dynamic_sampling_judges_groups_by_their_turns():
    same, early, late = [played(1.0, 0.0)] * 2, [played(1.0), played(0.0, 1.0)], [played(0.0, 1.0, 0.0)] * 2
    swapped, ones = [played(1.0, 0.0), played(0.0, 1.0)], torch.ones(2, 2)
    rollout, _ = resample(Rollout([early, same]), ones, lambda: (Rollout([late, swapped]), ones), 2, 0.9)
    assert rollout.groups == [early, swapped]
    assert rollout.turn_rewards.tolist() == [[1, 0], [0, 1], [1, 0], [0, 1]]
    assert rollout.equal_groups(ones, turn_discount=1.0).tolist() == [True, False]
