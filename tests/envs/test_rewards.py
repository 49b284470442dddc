"""The arguments that reward functions get from an episode with an environment."""

from dataclasses import replace

import numpy as np
import pytest
from accelerate.utils import set_seed

from padless.batch import Completion, Turn
from padless.config import RewardConfig
from padless.errors import UserError
from padless.rewards.combined import Score, load_rewards
from tests.envs.helpers import example, started

FILE = """
import sqlite3
made = []

class Game:
    def reset(self, level):
        self.level, self.db = level, sqlite3.connect(":memory:")
        made.append(self)
    def step(self, reply): ...

def query(environment):
    return environment.db.execute("select ?", [environment.level]).fetchone()[0] * (environment in made)

def reward(messages, turn_ids, **row):
    return dict(score=row["environment"].level, messages=messages, turn_ids=turn_ids, rest=sorted(row))

async def trl(prompts, completions, completion_ids, **kwargs):
    rows = zip(kwargs["environments"], prompts, completions, completion_ids)
    return [{"score": game.level, "given": given, "rest": sorted(kwargs)} for game, *given in rows]

def lengths(completions): return [len(each) for each in completions]

def queries(environments): return [query(each) for each in environments]
"""
MESSAGES = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd")]
TURNS = (Turn(np.array([1, 2]), [3]), Turn(np.array([1, 2, 3, 4]), [5, 6]))


def episode(games, level, turns=TURNS, **row):
    handle = started(games, level=level)
    return Completion(example(level=level, **row), "d", [5, 6], False, turns, MESSAGES, 1, handle, 0.25)


def rewards_of(games, *functions, path=None):
    config = RewardConfig({"file": 1.0}, path or games.cfg.path, list(functions))
    return load_rewards(config, environments=games)


def test_other_rewards_add_to_the_environments_reward(load):
    games = load(FILE)
    played = episode(games, 1, answer="d")
    assert load_rewards(RewardConfig(), environments=games)([played]) == [Score(0.25, {"env": 0.25})]
    both = load_rewards(RewardConfig({"exact": 2.0}), environments=games)
    assert both([played]) == [Score(2.25, {"env": 0.25, "exact": 1.0})]
    assert not both.sees_groups


def test_tools_without_any_reward_are_refused(load):
    tools = load("\nclass Quiet:\n    def reset(self): ...", "tools")
    with pytest.raises(UserError, match=r"Choose a reward.*get_reward\(\)"):
        load_rewards(RewardConfig(), environments=tools)


def test_a_reward_function_gets_the_episodes_messages_and_environment_object(load, tmp_path):
    games = load(FILE)
    episodes, rewards = [episode(games, 2), episode(games, 3)], rewards_of(games, "query", "reward")
    scores = rewards(episodes)
    assert [score.parts for score in scores] == [{"env": 0.25, "query": n, "reward": n} for n in (2, 3)]
    assert scores[0].extra == {
        "reward/messages": MESSAGES,
        "reward/turn_ids": [[[1, 2], [3]], [[1, 2, 3, 4], [5, 6]]],
        "reward/rest": ["completion", "completion_ids", "environment", "level", "prompt", "truncated"],
    }
    assert (rewards.sees_groups, rewards.reads_instances) == (False, True)
    with pytest.raises(
        UserError, match="`environment` could be the episode's environment, or the dataset's column"
    ):
        rewards.check(example(environment="maze"))

    (tmp_path / "other").mkdir()
    (tmp_path / "other/mine.py").write_text("def reward(environment): return -environment.level")
    assert rewards_of(games, path=str(tmp_path / "other/mine.py"))(episodes)[1].parts["file"] == -3


def test_with_tools_a_trl_style_reward_gets_the_same_arguments_as_in_trl(load):
    games = load(FILE)
    played, rewards = episode(games, 2), rewards_of(games, "trl")
    rewritten = replace(played, turns=(TURNS[0], Turn(np.array([1, 2, 9, 4]), [5, 6])))
    first, second = rewards([played, rewritten])
    assert first.parts["trl"] == 2
    assert first.extra["trl/given"] == [MESSAGES[:1], MESSAGES[1:], [3, 4, 5, 6]]
    assert first.extra["trl/rest"] == ["environments", "level", "log_extra", "log_metric", "trainer_state"]
    assert second.extra["trl/given"][2] == [3, 5, 6]
    assert (rewards.sees_groups, rewards.reads_instances) == (True, True)
    plain = rewards_of(games, "lengths")
    assert (plain.sees_groups, plain.reads_instances) == (True, False)


def test_a_trl_style_rewards_completion_always_ends_with_an_assistant_message(load):
    """Otherwise `completion[-1]` could be a tool's result, which would pass for the model's answer."""
    games = load(FILE)
    unanswered = replace(episode(games, 2), messages=[*MESSAGES, {"role": "tool", "content": "42"}])
    unplayed = replace(episode(games, 2, turns=()), messages=MESSAGES[:1])
    given = [score.extra["trl/given"][1] for score in rewards_of(games, "trl")([unanswered, unplayed])]
    assert given == [MESSAGES[1:], [{"role": "assistant", "content": ""}]]


def test_environments_on_different_ranks_get_different_random_numbers_after_a_reward_call(load, monkeypatch):
    games = load(
        "\nimport random, numpy\nclass Game:\n"
        "    def reset(self): return f'{random.random()} {numpy.random.rand()}'\n"
        "    def step(self, reply): ...\n"
        "def reward(completion): return 0"
    )
    rewards, tasks = rewards_of(games), []
    for seed, rank in ((10, 0), (20, 0), (10, 1), (10, 0)):
        monkeypatch.setenv("RANK", str(rank))
        set_seed(seed)
        rewards([episode(games, 2)])
        tasks.append(games.reset(example(), 0)[1].result().opening.split())
    assert len({draw for task in tasks[:3] for draw in task}) == 6
    assert tasks[3] == tasks[0]


def test_a_batched_reward_can_use_thread_bound_objects_at_a_concurrency_of_one(load):
    games = load(FILE)
    with pytest.raises(UserError, match=r"(?s)same thread.*env.concurrency=1"):
        rewards_of(games, "queries")([episode(games, 2)])
    games = load(FILE, concurrency=1)
    assert rewards_of(games, "queries", "query")([episode(games, 2)])[0].total == 4.25


def test_without_an_environment_messages_and_environment_are_ordinary_columns(tmp_path):
    (tmp_path / "r.py").write_text(
        "def reward(completion, messages, environment): return messages + environment"
    )
    rewards = load_rewards(RewardConfig({"file": 1.0}, str(tmp_path / "r.py")))
    assert rewards([Completion(example(messages=1, environment=2), "", [], False)])[0].total == 3
    rewards.close()
