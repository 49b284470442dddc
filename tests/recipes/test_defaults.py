"""Defaults whose effect shows only in a run. tests/config/test_defaults.py checks their values."""

import pytest

from tests.recipes.lab import lines


@pytest.mark.parametrize("recipe", ["grpo", "ppo"])
def test_rl_on_a_users_dataset_asks_for_a_reward(recipe, lab, tmp_path):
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
