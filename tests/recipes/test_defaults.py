"""A built-in task's defaults apply only to that task, and other data gets the usual ones."""

import runpy

import pytest
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from padless.config import PPOLossConfig, SchedulerConfig
from padless.config.defaults import apply_defaults, register_defaults
from padless.config.tree import get_nested
from tests.recipes.lab import ROOT, lines

OWN = {
    "rollout.max_new_tokens": 1024,
    "data.max_length": 4096,
    "scheduler.warmup_ratio": 0.1,
    "eval.every": 50,
}
TASK = {
    "rollout.max_new_tokens": 8,
    "scheduler.warmup_ratio": 0,
    "eval.every": 10,
    "reward.weights": {"f1": 1},
}
CASES = [
    ("grpo", "", TASK | {"optimizer.lr": 1e-5, "train.batch_size": 4}),
    ("grpo", "data=file", OWN | {"optimizer.lr": 1e-6, "train.batch_size": 32, "reward.weights": {}}),
    ("grpo", "data.source=file", OWN | {"optimizer.lr": 1e-6, "train.batch_size": 32, "reward.weights": {}}),
    ("grpo", "data=gsm8k", OWN | {"reward.weights": {"math": 1}}),
    ("grpo", "data=file reward=f1", {"reward.weights": {"f1": 1}}),
    ("grpo", "env=text", OWN | {"data.source": "env", "train.batch_size": 32, "reward.weights": {}}),
    ("ppo", "env=tools", OWN | {"data.source": "env", "loss.missing_eos_penalty": 1, "reward.weights": {}}),
    ("grpo", "data=file env=text", OWN | {"data.source": "file", "env.name": "text"}),
    ("grpo", "env=tools data=gsm8k", {"data.source": "hub", "reward.weights": {"math": 1}}),
    ("grpo", "env=drawers", {"data.source": "drawers", "train.batch_size": 4, "reward.weights": {}}),
    ("grpo", "env=drawers lora=default train.batch_size=3", {"optimizer.lr": 1e-4, "train.batch_size": 3}),
    ("grpo", "env=drawers", {"data.max_length": 4096, "loss.importance_cap": None}),
    ("ppo", "env=drawers engine=vllm", {"data.max_length": 1024, "loss.importance_cap": 2}),
    ("grpo", "engine=vllm loss.importance_cap=null", {"loss.importance_cap": None}),
    ("grpo", "env=tools engine=vllm", {"env.concurrency": 1024}),
    ("grpo", "engine=vllm loss=cispo", {"loss.importance_cap": 5}),
    ("grpo", "env=drawers data=file", OWN | {"env.path": "builtin:drawers", "train.batch_size": 32}),
    ("grpo", "env=calculator", {"data.source": "calculator", "reward.weights": {"math": 1}}),
    ("grpo", "data=calculator", {"env.name": "none", "reward.weights": {"math": 1}}),
    ("sft", "", TASK | {"optimizer.lr": 2e-5, "train.batch_size": 8}),
    ("sft", "data=gsm8k", {"reward.weights": {"math": 1}}),
    ("sft", "data=hub", OWN | {"optimizer.lr": 2e-5, "train.batch_size": 128}),
    ("sft", "data=file lora=default", {"optimizer.lr": 2e-4}),
    ("sft", "data=file lora=default optimizer.lr=3e-5", {"optimizer.lr": 3e-5}),
    ("sft", "data=file scheduler.warmup_steps=0", {"scheduler.warmup_ratio": 0}),
    ("dpo", "data=file", OWN | {"optimizer.lr": 1e-6, "train.batch_size": 128}),
    (
        "ppo",
        "",
        TASK | {"loss.missing_eos_penalty": 0, "loss.critic_warmup_steps": 0, "loss.critic_lr": 5e-6},
    ),
    ("ppo", "data=file", OWN | {"loss.missing_eos_penalty": 1, "loss.critic_warmup_steps": None}),
]


@pytest.mark.parametrize(
    ("recipe", "overrides", "expected"), CASES, ids=[" ".join(case[:2]) for case in CASES]
)
def test_the_defaults_that_a_command_resolves_to(recipe, overrides, expected):
    config = resolved(recipe, overrides, stored={})
    assert {key: get_nested(config, tuple(key.split("."))) for key in expected} == expected


@pytest.mark.parametrize(("to", "limit"), [("env=drawers", 99), ("data=cities", 8), ("env=text", 1024)])
def test_a_branch_keeps_a_tasks_values_only_on_that_task(to, limit):
    stored = {"data": {"source": "drawers"}, "rollout": {"max_new_tokens": 99}}
    assert resolved("grpo", to, stored)["rollout"]["max_new_tokens"] == limit


def resolved(recipe, overrides, stored):
    register_defaults(runpy.run_path(str(ROOT / "recipes" / f"{recipe}.py"))["Config"])
    with initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
        written = OmegaConf.to_container(compose(recipe, overrides.split()))
    apply_defaults(written, stored)
    return OmegaConf.to_container(OmegaConf.create(written), resolve=True)


def test_warm_ups_follow_the_runs_length():
    assert [SchedulerConfig(warmup_ratio=0.1).in_steps(n).warmup_steps for n in (1, 30, 31)] == [1, 3, 4]
    warmup = PPOLossConfig(critic_warmup_steps=None).critic_warmup
    assert [warmup(steps, policy_has_moved=False) for steps in (1, 2, 30, 999)] == [0, 1, 3, 20]
    assert warmup(999, policy_has_moved=True) == 0


@pytest.mark.parametrize("recipe", ["grpo", "ppo"])
def test_rl_on_other_data_asks_for_a_reward(recipe, lab, tmp_path):
    errors = lab.run(recipe, tmp_path / "run", "reward=auto", "reward.path=null", fails=True).stderr
    assert "Say what to reward" in errors and not (tmp_path / "run").exists()


def test_ppo_warms_its_critic_up_and_penalises_a_reply_that_was_cut_off(lab, tmp_path):
    settings = [
        "loss.critic_warmup_steps=null",
        "scheduler.warmup_ratio=0.5",
        "train.minibatches=1",
        "loss.gae_lambda=1",
    ]
    for name, penalty in (("plain", 0), ("penalised", 50)):
        lab.run("ppo", tmp_path / name, *settings, f"loss.missing_eos_penalty={penalty}")
    plain, penalised = (lines(tmp_path / name)[1:] for name in ("plain", "penalised"))
    assert [line.get("train/lr") for line in plain] == [None, 1e-3, 1e-3] and plain[0]["critic/lr"] == 5e-4
    assert plain[1]["train/kl"] == 0 != plain[2]["train/kl"]
    assert plain[0]["rollout/truncated"] == 1 and plain[0]["reward/mean"] == penalised[0]["reward/mean"]
    returns = [
        (2 * run[0]["critic/loss"]) ** 0.5 for run in (plain, penalised)
    ]  # the first values are near 0
    assert returns[0] < 1 and returns[1] == pytest.approx(50 - plain[0]["reward/mean"], abs=0.2)
