"""What the defaults resolve to: on built-in tasks and users' data, with LoRA and vLLM, and on a resume."""

import pytest
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from padless.config import PPOLossConfig, SchedulerConfig
from padless.config.defaults import apply_defaults, register_defaults
from padless.config.tree import get_nested, override_key
from padless.launch.recipe_schema import read_bundled_schema
from padless.paths import bundled

OWN_DATA = {
    "rollout.max_new_tokens": 1024,
    "data.max_length": 4096,
    "scheduler.warmup_ratio": 0.1,
    "eval.every": 50,
}
CITIES = {
    "rollout.max_new_tokens": 8,
    "scheduler.warmup_ratio": 0,
    "eval.every": 10,
    "reward.weights": {"f1": 1},
}
CASES = [
    ("grpo", "", CITIES | {"optimizer.lr": 1e-5, "train.batch_size": 4}),
    ("grpo", "data=file", OWN_DATA | {"optimizer.lr": 1e-6, "train.batch_size": 32, "reward.weights": {}}),
    (
        "grpo",
        "data.source=file",
        OWN_DATA | {"optimizer.lr": 1e-6, "train.batch_size": 32, "reward.weights": {}},
    ),
    ("grpo", "data=gsm8k", OWN_DATA | {"reward.weights": {"math": 1}}),
    ("grpo", "data=file reward=f1", {"reward.weights": {"f1": 1}}),
    ("grpo", "env=text", OWN_DATA | {"data.source": "env", "train.batch_size": 32, "reward.weights": {}}),
    (
        "ppo",
        "env=tools",
        OWN_DATA | {"data.source": "env", "loss.missing_eos_penalty": 1, "reward.weights": {}},
    ),
    ("grpo", "data=file env=text", OWN_DATA | {"data.source": "file", "env.name": "text"}),
    ("grpo", "env=tools data=gsm8k", {"data.source": "hub", "reward.weights": {"math": 1}}),
    ("grpo", "env=drawers", {"data.source": "drawers", "train.batch_size": 4, "reward.weights": {}}),
    ("grpo", "env=drawers lora=default train.batch_size=3", {"optimizer.lr": 1e-4, "train.batch_size": 3}),
    ("grpo", "env=drawers", {"data.max_length": 4096, "loss.importance_cap": None}),
    ("ppo", "env=drawers engine=vllm", {"data.max_length": 1024, "loss.importance_cap": 2}),
    ("grpo", "engine=vllm loss.importance_cap=null", {"loss.importance_cap": None}),
    ("grpo", "env=tools engine=vllm", {"env.concurrency": 1024}),
    ("grpo", "engine=vllm loss=cispo", {"loss.importance_cap": 5}),
    ("grpo", "env=drawers data=file", OWN_DATA | {"env.path": "builtin:drawers", "train.batch_size": 32}),
    ("grpo", "env=calculator", {"data.source": "calculator", "reward.weights": {"math": 1}}),
    ("grpo", "data=calculator", {"env.name": "none", "reward.weights": {"math": 1}}),
    ("sft", "", CITIES | {"optimizer.lr": 2e-5, "train.batch_size": 8}),
    ("sft", "data=gsm8k", {"reward.weights": {"math": 1}}),
    ("sft", "data=hub", OWN_DATA | {"optimizer.lr": 2e-5, "train.batch_size": 128}),
    ("sft", "data=file lora=default", {"optimizer.lr": 2e-4}),
    ("sft", "data=file lora=default optimizer.lr=3e-5", {"optimizer.lr": 3e-5}),
    ("sft", "data=file scheduler.warmup_steps=0", {"scheduler.warmup_ratio": 0}),
    ("dpo", "data=file", OWN_DATA | {"optimizer.lr": 1e-6, "train.batch_size": 128}),
    (
        "ppo",
        "",
        CITIES | {"loss.missing_eos_penalty": 0, "loss.critic_warmup_steps": 0, "loss.critic_lr": 5e-6},
    ),
    ("ppo", "data=file", OWN_DATA | {"loss.missing_eos_penalty": 1, "loss.critic_warmup_steps": None}),
]


@pytest.mark.parametrize(
    ("recipe", "overrides", "expected"), CASES, ids=[" ".join(case[:2]) for case in CASES]
)
def test_overrides_resolve_to_the_expected_defaults(recipe, overrides, expected):
    config = resolved(recipe, overrides, stored={})
    assert {key: get_nested(config, tuple(key.split("."))) for key in expected} == expected


@pytest.mark.parametrize(("to", "limit"), [("env=drawers", 99), ("data=cities", 8), ("env=text", 1024)])
def test_a_toy_datasets_stored_defaults_are_dropped_when_the_dataset_changes(to, limit):
    stored = {"data": {"source": "drawers"}, "rollout": {"max_new_tokens": 99}}
    assert resolved("grpo", to, stored)["rollout"]["max_new_tokens"] == limit


def test_a_resume_keeps_the_checkpoints_defaults_except_those_that_depend_on_the_engine():
    stored = resolved("grpo", "env=tools", stored={})
    stored["optimizer"]["lr"] = 7e-7
    del stored["rollout"]["forfeit"]  # as in a checkpoint that predates the key
    config = resolved("grpo", "env=tools engine=vllm", stored)
    assert (config["optimizer"]["lr"], config["rollout"]["forfeit"]) == (7e-7, False)
    assert (config["env"]["concurrency"], config["loss"]["importance_cap"]) == (1024, 2)
    assert resolved("grpo", "env=tools rollout.forfeit=true", stored)["rollout"]["forfeit"]


@pytest.mark.parametrize(
    "recipe", ["sft", "dpo", "kto", "reward_model", "grpo", "ppo", "distill", "generate"]
)
def test_hydra_can_resolve_the_typed_config_as_its_resolve_flag_does(recipe):
    register_defaults(read_bundled_schema(recipe).schema)
    with initialize_config_dir(str(bundled("conf")), version_base="1.3"):
        OmegaConf.resolve(config := compose(recipe, ["data=file", "data.path=x"]))
    assert not config.reward.weights.get("f1")


def resolved(recipe, overrides, stored):
    register_defaults(read_bundled_schema(recipe).schema)
    with initialize_config_dir(str(bundled("conf")), version_base="1.3"):
        written = OmegaConf.to_container(compose(recipe, overrides.split()))
    apply_defaults(written, stored, set(map(override_key, overrides.split())))
    return OmegaConf.to_container(OmegaConf.create(written), resolve=True)


def test_warmups_scale_with_the_number_of_steps():
    assert [SchedulerConfig(warmup_ratio=0.1).in_steps(n).warmup_steps for n in (1, 30, 31)] == [1, 3, 4]
    warmup = PPOLossConfig(critic_warmup_steps=None).critic_warmup
    assert [warmup(steps, policy_has_moved=False) for steps in (1, 2, 30, 999)] == [0, 1, 3, 20]
    assert warmup(999, policy_has_moved=True) == 0
