"""Training a mixture of experts, end to end."""

import json

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from padless.checkpoints.load import parse_state, serialize_state
from tests.model.adapters import export_checkpoint
from tests.recipes.lab import assert_same_run, lines, read_metrics, weights
from tests.tiny import save_tiny

KEY = "model.router_aux_loss_coef"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """An override for a model with so many experts that most get no token in a short pass."""
    experts = {"num_local_experts": 16, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
    return f"model.name_or_path={save_tiny(tmp_path_factory.mktemp('experts'), 'mixtral', **experts)}"


def test_moe_on_two_ranks_matches_one_and_the_dry_run_predicts_the_microbatches(lab, model, tmp_path):
    short = [model, "train.max_steps=2", "eval.max_examples=0", f"{KEY}=null"]
    assert f"{KEY}=0.5" in lab.run("sft", tmp_path / "1", *short).stdout
    assert lines(tmp_path / "1")[-1]["train/aux_loss"] > 2

    sweep = [*short, "-m", "microbatch.max_tokens=40,4096"]
    lab.run("sft", tmp_path / "2", *sweep, "train.gradient_checkpointing=true", ranks=2)
    for job, budget in (("0", 40), ("1", 4096)):
        dry_run = f"microbatch.max_tokens={budget}", "dry_run=true", "assume.ranks=2"
        lab.run("sft", tmp_path / f"dry_{job}", *short, *dry_run)
        assert_same_run(tmp_path / "2" / job, tmp_path / "1")
        assert lines(tmp_path / f"dry_{job}") == read_metrics(tmp_path / "2" / job, "train/")


def test_an_old_checkpoint_resumes_without_the_router_loss_but_a_new_run_may_add_it(lab, model, tmp_path):
    old = tmp_path / "old"
    short = [model, "train.max_steps=2", "eval.max_examples=0"]
    lab.run("sft", old, *short, f"{KEY}=0", "train.max_steps=1")
    checkpoint = old / "checkpoints" / "step_000001"
    state, files = parse_state(checkpoint)
    del state["config"]["model"]["router_aux_loss_coef"]
    state["overrides"].remove(f"{KEY}=0")
    (checkpoint / "state.json").write_text(serialize_state(state, files))

    lab.run("sft", tmp_path / "new", *short, f"checkpoint.branch={checkpoint}", f"{KEY}=0.1")
    assert "train/aux_loss" in lines(tmp_path / "new")[-1]
    assert "no load-balancing loss" in lab.run("sft", old, *short, f"checkpoint.resume={old}").stdout
    assert lines(old)[-1]["step"] == 2 and "aux_loss" not in json.dumps(lines(old))


def test_a_run_from_before_the_defaults_changed_keeps_its_loss_and_its_adapters(lab, tmp_path):
    """Such a run stored a null coefficient, and peft left GPT-OSS's experts without adapters."""
    source = f"model.name_or_path={save_tiny(tmp_path / 'base', 'sinks', router_aux_loss_coef=0.9)}"
    short, old = [source, "lora=default", "eval.max_examples=0"], tmp_path / "old"
    as_before = [f"{KEY}=null", "lora.experts=null"]
    lab.run("sft", old, *short, *as_before, "train.max_steps=1")
    state, files = parse_state(checkpoint := old / "checkpoints" / "step_000001")
    del state["config"]["lora"]["experts"]
    state["overrides"] = [each for each in state["overrides"] if each not in as_before]
    (checkpoint / "state.json").write_text(serialize_state(state, files))

    export_checkpoint(checkpoint, tmp_path / "exported")
    assert_close(weights(tmp_path / "exported"), weights(old / "model"), rtol=0, atol=0)
    resumed = lab.run("sft", old, *short, "train.max_steps=2", f"checkpoint.resume={old}")
    assert f"{KEY}=0.9" in " ".join(resumed.stdout.split()) and "train/aux_loss" in lines(old)[-1]
    assert not any("experts" in key for key in load_file(old / "adapter/adapter_model.safetensors"))
