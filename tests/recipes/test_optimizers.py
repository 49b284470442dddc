"""Runs with other optimizers and with frozen parameters: resuming, exporting and the memory estimate."""

import re
import shutil

import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import load_file
from transformers import Qwen3Config

from padless.api.training import format_overrides
from padless.checkpoints.export_command import export_folders
from padless.checkpoints.load import read_tensors
from padless.config import RunConfig
from padless.config.defaults import apply_defaults
from padless.run import load_recipe
from tests.recipes.lab import assert_identical, edited, weights
from tests.tiny import tiny_tokenizer

SAVING = ["checkpoint.every=2", "checkpoint.keep=null"]
FROZEN = "model.freeze=[*.embed_tokens.*,*.layers.0.*]"
OWN_MODELS = """
    run.models.moving_reference()
    run.models.set_optimizer(run.models.critic(1e-3), "torch.optim.SGD")
    for step in run.steps("""


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("ppo", ["optimizer=muon", FROZEN]),
        ("sft", ["optimizer=adamw_8bit", "lora=default", "model.freeze=[*.layers.0.*,*.lora_A.*]", "seed=1"]),
        ("sft", ["optimizer._target_=torch.optim.RMSprop", "+optimizer.momentum=0.5", FROZEN]),
    ],
)
def test_a_run_resumes_and_exports_exactly_and_leaves_frozen_weights_alone(recipe, settings, lab, tmp_path):
    lab.run(recipe, whole := tmp_path / "whole", *settings, *SAVING)
    shutil.copytree(whole, resumed := tmp_path / "resumed", ignore=shutil.ignore_patterns("*3", "model"))
    assert (
        "after step 2" in lab.run(recipe, resumed, *settings, *SAVING, f"checkpoint.resume={resumed}").stdout
    )
    assert_identical(resumed, whole)

    start, trained = weights(lab.model), weights(whole / "model")
    for name, tensor in start.items():
        is_trained = ".layers.1." in name and "proj" in name if "lora=default" in settings else None
        if is_trained is None:
            is_trained = not re.search(r"embed_tokens|layers\.0\.", name)
        assert tensor.equal(trained[name]) != is_trained, name
    stored = read_tensors(whole / "checkpoints/step_000003")
    if "lora=default" in settings:  # a frozen half of an adapter is random, so only the run knows it
        layer = "model.layers.1.mlp.up_proj"
        a, b = (stored[f"policy/weight/model.{layer}.lora_{half}.default.weight"] for half in "AB")
        torch.testing.assert_close(trained[f"{layer}.weight"], start[f"{layer}.weight"] + 2 * b @ a)
    else:
        assert not [name for name in stored if ".layers.0." in name]
    exported = export_folders(whole, tmp_path / "exported", False, None)[0]
    torch.testing.assert_close(weights(exported), trained, rtol=0, atol=0)
    if recipe == "ppo":
        critic, name = load_file(whole / "critic/model.safetensors"), "model.layers.{}.mlp.up_proj.weight"
        assert [critic[name.format(n)].equal(start[name.format(n)]) for n in (0, 1)] == [True, False]


def test_a_branch_may_change_the_optimizer_but_inherits_no_import_path(lab, tmp_path):
    target = "optimizer._target_=torch.optim.Adagrad"
    lab.run("sft", run := tmp_path / "run", target, "+optimizer.lr_decay=0.1", *SAVING)
    branch = f"checkpoint.branch={run}/checkpoints/step_000002"
    assert f"add {target}" in lab.run("sft", tmp_path / "refused", branch, fails=True).stderr
    assert "_target_ was" in lab.run("sft", run, f"checkpoint.resume={run}", fails=True).stderr

    assert "afresh" in lab.run("sft", tmp_path / "muon", branch, "optimizer=muon").stdout
    state = read_tensors(tmp_path / "muon/checkpoints/step_000003")
    assert state["policy/step/model.model.norm.weight"] == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.freeze=[embed_tokens]"], "'embed_tokens' matches none"),
        (["model.freeze=[*.embed_tokens.*,*.mlp.*]", "lora=default"], "'*.embed_tokens.*' matches none"),
        (["model.freeze=[*]", "dry_run=true"], "nothing to train"),
        (["optimizer.lr_scales={*.layers.0.*:2}", FROZEN, "dry_run=true"], "lr_scales: '*.layers.0.*'"),
        (["optimizer.momentum=0.95"], "needs optimizer=muon"),
        (["optimizer.amsgrad=true"], "no key optimizer.amsgrad"),
        (["optimizer._target_=torch.optim.SGD", "optimizer.eps=1e-8", "dry_run=true"], "argument 'eps'"),
    ],
)
def test_a_setting_that_would_have_no_effect_is_refused(settings, message, lab, tmp_path):
    assert message in lab.run("sft", tmp_path / "run", *settings, fails=True).stderr


def test_muons_default_rate_is_ten_times_adamws_even_on_a_branch_from_adamw():
    sft, stored = (
        load_recipe("sft"),
        {"data": {"source": "cities"}, "optimizer": {"name": "adamw", "lr": 7.0}},
    )
    rates = [sft.configure([f"optimizer={name}"]).cfg.optimizer.lr for name in ("adamw", "muon")]
    assert rates[1] == pytest.approx(10 * rates[0])
    for name, keeps_rate in (("adamw_8bit", True), ("muon", False)):
        config = OmegaConf.to_container(OmegaConf.structured(RunConfig))
        config["optimizer"] |= {"name": name, "lr": "${default_lr:1e-5,{}}"}
        apply_defaults(config, stored)
        assert (config["optimizer"]["lr"] == 7.0) == keeps_rate


def test_padless_train_takes_globs_as_the_keys_of_a_dict():
    scales = {"*.layers.[01].*": 0.5, "*.norm.*": 2.0}
    arguments = format_overrides({"optimizer": {"lr_scales": scales}})
    assert load_recipe("sft").configure(arguments).cfg.optimizer.lr_scales == scales


def test_the_dry_run_counts_the_optimizer_frozen_weights_and_a_recipes_own_models(lab, tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 16384, "num_hidden_layers": 4, "vocab_size": 300}
    Qwen3Config(**sizes).save_pretrained(model := tmp_path / "model")  # 2**30 weights, nearly all in blocks
    tiny_tokenizer().save_pretrained(model)

    def gib(name, *settings, script=None):
        planning = [
            f"model.name_or_path={model}",
            "dry_run=true",
            "assume.gpu_gib=80",
            "train.precision=bf16",
        ]
        shown = lab.run("sft", tmp_path / name, *planning, *settings, script=script).stdout
        return round(float(re.search(r"([\d.]+) GiB of weights", shown)[1]))

    # A trained weight has 2 bytes in bf16, 4 as a master, 4 of gradient, and its optimizer's state.
    assert gib("8bit", "optimizer=adamw_8bit") == 12
    assert gib("frozen", "optimizer=muon", "model.freeze=[*.layers.0.*,*.layers.1.*]") == (14 + 2) / 2
    script = edited("sft", "\n    for step in run.steps(", OWN_MODELS, tmp_path)
    assert gib("own", script=script) == 18 + 6 + 6
