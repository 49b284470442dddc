"""`RolloutGenerator` without an environment, and `resample`."""

from functools import partial

import torch

from padless.rollout import Rollout, resample
from tests.building import Letters, examples_of, generator
from tests.tiny import tiny_model

START = list(range(30, 38))
EXAMPLES = examples_of([[*START, 5, 6, 7], [9], [*START, 8], [3, 4, 3, 4], [*START, 5, 6, 7]])


def output_ids(rollout):
    return [[sample.completion.ids for sample in group] for group in rollout.groups]


def test_a_completion_depends_on_the_seed_its_example_and_its_sample_number():
    rollouts = generator(tiny_model())
    expected = output_ids(rollouts.generate(EXAMPLES, (0,)))
    assert expected[0] != expected[4], "two examples with one prompt draw apart"
    assert output_ids(rollouts.generate(EXAMPLES, (1,))) != expected
    assert output_ids(rollouts.generate(EXAMPLES[::-1], (0,))) == expected[::-1]
    assert output_ids(rollouts.generate(EXAMPLES[2:3], (0,), samples=2)) == [expected[2][:2]]
    twice = output_ids(rollouts.generate(EXAMPLES[2:3] * 2, (0,), samples=2))
    assert twice == [expected[2][:2], expected[2][2:]], "an example that is given twice draws apart"


def test_a_stop_token_or_string_ends_the_ids_and_is_not_in_the_text():
    letters = Letters()
    rollout = generator(tiny_model(), stop=["abc", "ee"], group_size=16).generate(EXAMPLES, (0,))
    endings = set()
    for completion in (episode.completion for episode in rollout.episodes):
        *body, last = completion.ids
        text = letters.decode(completion.ids)
        assert not letters.stop_ids & set(body)
        assert "abc" not in text[:-1] and "ee" not in text[:-1]
        ending = (
            "eos" if last in letters.stop_ids else next((s for s in ("abc", "ee") if text.endswith(s)), "")
        )
        assert completion.text == (text[:-1] if ending == "eos" else text.removesuffix(ending))
        assert completion.truncated == (not ending)
        endings.add(ending)
    assert endings == {"eos", "abc", "ee", ""}


def test_dynamic_sampling_replaces_equal_reward_groups_for_a_limited_number_of_rounds():
    def fresh(draws):
        names, rewards = draws.pop(0)
        return Rollout(names), torch.tensor(rewards)

    first = Rollout(["a", "b", "c"]), torch.tensor([[1.0, 1], [0, 1], [0, 0]])
    draws = [(["d", "e"], [[0.0, 0], [2, 3]]), (["f", "g"], [[4.0, 5], [6, 7]]), None]
    rollout, rewards = resample(*first, partial(fresh, draws), rounds=5)
    assert (rollout.groups, rewards.tolist(), draws) == (["e", "b", "f"], [[2, 3], [0, 1], [4, 5]], [None])

    hopeless = [(["x"], [[0.0, 0]])] * 3
    assert resample(*first, partial(fresh, hopeless), rounds=2)[0].groups == ["a", "b", "c"]
    assert len(hopeless) == 1
