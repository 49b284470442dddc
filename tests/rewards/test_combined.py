"""The weighted sum of several rewards."""

import pickle
import shutil
from pathlib import Path

import pytest
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from padless.config import DataConfig, RewardConfig, RunConfig
from padless.envs.run_context import RunContext
from padless.errors import UserError
from padless.rewards.combined import Score, load_rewards
from tests.rewards.helpers import completion


def test_hydra_composes_several_rewards_with_weights(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "conf/reward", tmp_path / "reward")
    (tmp_path / "recipe.yaml").write_text("defaults: [reward_test_schema, _self_, {reward: f1}]")
    ConfigStore.instance().store("reward_test_schema", RunConfig)
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert compose("recipe", ["reward=math"]).reward.weights == {"math": 1.0}
        config = compose("recipe", ["reward=[f1,exact]", "reward.weights.exact=0.5"])
    rewards = load_rewards(OmegaConf.to_object(config.reward))
    scores = rewards([completion(text, answer="Paris") for text in ("Paris", "It is Paris")])
    assert pickle.loads(pickle.dumps(scores)) == [
        Score(1.5, {"f1": 1.0, "exact": 1.0}),
        Score(0.5, {"f1": 0.5, "exact": 0.0}),
    ]
    assert rewards([]) == []


def test_a_reward_that_returns_none_adds_nothing_to_the_total(tmp_path):
    (tmp_path / "r.py").write_text("def reward(prompt, completion): return 2")
    rewards = load_rewards(RewardConfig({"f1": 1.0, "file": -0.5}, str(tmp_path / "r.py")))
    assert rewards([completion("Paris", answer=None)]) == [Score(-1.0, {"f1": None, "file": 2.0})]


@pytest.mark.parametrize(("weights", "total"), [((1, 0), None), ((0, 0), 0), ((0, 3), 6)])
def test_the_total_is_none_if_only_a_reward_of_weight_zero_gives_a_score(tmp_path, weights, total):
    (tmp_path / "r.py").write_text("def reward(prompt, completion): return 2")
    rewards = load_rewards(RewardConfig(dict(zip(("f1", "file"), weights)), str(tmp_path / "r.py")))
    assert rewards([completion("Paris", answer=None)]) == [Score(total, {"f1": None, "file": 2.0})]


def test_a_stop_request_during_scoring_still_returns_one_entry_per_completion():
    scores = load_rewards(RewardConfig({"f1": 1.0}))([completion("a", answer="a")] * 2, stop=lambda: True)
    assert scores == [Score(None, {"f1": None})] * 2


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (RewardConfig(), "Choose a reward"),
        (RewardConfig({"bleu": 1.0}), "names no reward"),
        (RewardConfig({"f1": float("nan")}), "finite"),
        (RewardConfig({"f1": 1.0}, path="r.py"), "reward.path needs reward=file"),
        (RewardConfig({"f1": 1.0}, label="good"), "reward.label needs reward=model"),
        (RewardConfig({"file": 1.0}), "needs reward.path"),
        (RewardConfig({"model": 1.0}), "needs reward.name_or_path"),
        (RewardConfig({"file": 1.0}, path="absent.py"), "there is none"),
    ],
)
def test_invalid_configs_are_refused(config, message):
    with pytest.raises(UserError, match=message):
        load_rewards(config)


def test_reward_errors_in_a_dataset_mix_name_that_datasets_config_keys():
    with pytest.raises(UserError, match=r"^data\.sources\.math\.reward\.path must be"):
        load_rewards(RewardConfig({"file": 1.0}, "absent.py", location="data.sources.math.reward"))
    context = RunContext(data=DataConfig(location="data.sources.math"))
    with pytest.raises(UserError, match=r"data\.sources\.math\.columns\.answer="):
        load_rewards(RewardConfig({"f1": 1.0}), context=context).check(completion("").example)
