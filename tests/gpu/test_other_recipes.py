"""Distillation, reward models and KTO on the pretend GPU."""

import pytest

from tests.recipes.lab import lines


@pytest.mark.parametrize("recipe", ["distill", "reward_model", "kto"])
def test_bf16_loss_and_grad_norm_are_close_to_those_in_fp32(recipe, lab, tmp_path):
    settings = ["train.precision=fp32,bf16", "microbatch.max_tokens=null", "train.max_steps=1"]
    settings += ["on_policy=false"] * (recipe == "distill")  # rounding may draw other tokens
    result = lab.run(recipe, tmp_path / "sweep", "-m", *settings, gpu="")
    exact, rounded = (lines(tmp_path / "sweep" / job)[1] for job in "01")
    for name in ("train/loss", "train/grad_norm"):
        assert rounded[name] == pytest.approx(exact[name], rel=0.05) != 0
    assert "varlen_attn" in result.stdout
