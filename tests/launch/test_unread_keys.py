"""A `loss.*` setting that a copied recipe has no code for is refused, and no other setting is."""

import shutil
from dataclasses import fields

import pytest

from padless.errors import UserError
from padless.launch.unread_keys import attributes_read
from padless.run import load_recipe
from tests.recipes.lab import ROOT, edited

RELEASED = ROOT / "tests/released/ba433a6_recipes"


@pytest.mark.parametrize(
    ("recipe", "key"),
    [("grpo", "entropy_coef"), ("grpo", "top_entropy_quantile"), ("ppo", "turn_discount")],
)
def test_an_earlier_releases_recipe_refuses_a_later_key(recipe, key):
    with pytest.raises(UserError, match=rf"^{recipe}.py never reads loss.{key}, so"):
        load_recipe(RELEASED / f"{recipe}.py").configure([f"loss.{key}=0.5", "loss.clip_high=0.3"])


def test_a_key_in_a_users_yaml_counts_and_one_of_a_preset_does_not(tmp_path):
    rloo = load_recipe(edited("grpo", "cfg.loss.resample_rounds", "0", tmp_path))
    assert rloo.configure(["loss=dapo"]).cfg.loss.resample_rounds == 3
    with pytest.raises(UserError, match=r"never reads loss\.resample_rounds"):
        rloo.configure(["loss.resample_rounds=3"])

    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("# @package _global_\nloss: {turn_discount: 0.9}\n")
    with pytest.raises(UserError, match=r"never reads loss\.turn_discount"):
        load_recipe(RELEASED / "grpo.py").configure([f"--config-dir={tmp_path}", "experiment=mine"])


@pytest.mark.parametrize("use", ["getattr(cfg.loss, 'resample_' + 'rounds')", "helpers.rounds(cfg)"])
def test_a_recipe_that_hands_its_config_to_other_code_is_not_refused(use, tmp_path):
    load_recipe(edited("grpo", "cfg.loss.resample_rounds", use, tmp_path)).configure(
        ["loss.resample_rounds=3"]
    )


@pytest.mark.parametrize("name", ["dpo", "grpo", "ppo", "reward_model"])
def test_a_copy_of_a_bundled_recipe_reads_every_key_of_its_loss(name, tmp_path):
    recipe = load_recipe(shutil.copy(ROOT / f"recipes/{name}.py", tmp_path))
    loss = type(recipe.schema().loss)
    assert {spec.name for spec in fields(loss)} <= attributes_read(recipe, loss)


def test_an_earlier_dpo_recipe_says_what_it_lacks_for_an_sft_term(lab, tmp_path):
    result = lab.run("dpo", tmp_path / "run", "loss.sft_weight=1", script=RELEASED / "dpo.py", fails=True)
    assert "sft_weights=chosen_weights(mask)" in result.stderr and "Traceback" not in result.stderr
