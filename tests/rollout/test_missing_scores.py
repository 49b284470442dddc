"""The rules for episodes without a real score."""

import runpy
import sys
from math import nan
from pathlib import Path
from statistics import fmean, stdev
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from padless.batch import Episode
from padless.errors import UserError
from padless.losses import equal_groups, group_advantages
from padless.rollout import Rollout, resample
from padless.rollout.missing_scores import DroppedTaskCounter, apply_forfeits


def episode(end, index=0):
    return Episode((), np.zeros(0, np.float32), end, index=index)


@pytest.mark.parametrize("scale_by_std", [True, False])
def test_a_missing_reward_is_left_out_of_the_advantage_baseline(scale_by_std):
    rewards = torch.tensor([[nan, 8, 8, 8], [nan, nan, nan, nan], [nan, -2, nan, nan], [1, nan, 2, 6]])
    real = [(reward - fmean([1, 2, 6])) / (stdev([1, 2, 6]) if scale_by_std else 1) for reward in (1, 2, 6)]
    expected = [0] * 12 + [real[0], 0, *real[1:]]
    assert group_advantages(rewards, scale_by_std).tolist() == pytest.approx(expected, abs=1e-4)
    assert equal_groups(rewards).tolist() == [True, True, True, False]


def test_dynamic_sampling_replaces_a_group_whose_non_missing_rewards_are_equal():
    fresh = Rollout(["none", "one", "mixed"]), torch.tensor([[nan, nan, nan], [nan, 1, nan], [0, nan, 1]])
    rollout, _ = resample(Rollout(["tied"]), torch.tensor([[nan, 8, 8]]), lambda: fresh, rounds=1)
    assert rollout.groups == ["mixed"]


@pytest.mark.parametrize("shift", [-10, 10])
def test_a_cut_off_episode_gets_the_rollouts_lowest_reward_even_if_that_is_positive(shift):
    ends = ["done", "out_of_turns", "cut_off", "out_of_room", "cut_off", "dropped"]
    totals = apply_forfeits(list(np.array([1, 2, 3, 4, nan, nan]) + shift), list(map(episode, ends)))
    np.testing.assert_array_equal(totals, np.array([1, 2, 1, 1, nan, nan]) + shift)


def count(tasks, dropped, indices):
    for index in indices:
        tasks.count([[episode("dropped" if dropped(index) else "done", index)] * 2])


def test_overlong_examples_within_max_dropped_do_not_stop_a_run_even_if_seen_first():
    tasks = DroppedTaskCounter(size=10, max_dropped=0.1, max_prompt_length=50)
    count(tasks, lambda index: index == 0, [*range(10)] * 3)
    with pytest.raises(UserError, match=r"2 of the 10 examples .* over 50 tokens, .*max_dropped=0\.2\.$"):
        count(tasks, lambda _: True, [5])


def test_a_large_dataset_of_mostly_overlong_prompts_raises_after_a_few_examples():
    with pytest.raises(UserError, match="3 of the 4 examples"):
        count(DroppedTaskCounter(100_000, 0.1, 50), lambda index: index % 4, range(8))


def test_dropping_every_example_raises_even_with_max_dropped_1():
    with pytest.raises(UserError, match=r"3 of the 3 examples .* limit a prompt\)\.$"):
        count(DroppedTaskCounter(3, 1.0, 50), lambda _: True, range(3))


def test_the_textarena_example_rewards_an_invalid_move_less_than_a_played_game(monkeypatch):
    """The stand-in pays for a near miss however the game ends, as TextArena's does."""

    class Game:
        def reset(self, num_players, seed):
            pass

        def step(self, reply):
            self.details = {0: {"invalid_move": "[" not in reply}}
            return True, {}

        def get_observation(self):
            return 0, []

        def close(self):
            return {0: 0.7}, self.details

    monkeypatch.setitem(sys.modules, "textarena", SimpleNamespace(make=lambda _, max_turns: Game()))
    game = runpy.run_path(str(Path(__file__).parents[2] / "examples/textarena_game.py"))["Environment"]()
    game.reset(seed=0)
    assert [game.step(reply)[1] for reply in ("[3]", "I give up")] == [0.7, -1]
