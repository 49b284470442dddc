"""The models that a run saves, and `padless export`."""

import json
import math
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from padless.checkpoints import export_command
from padless.checkpoints.load import read_state, read_tensors
from padless.config import ModelConfig
from padless.errors import UserError
from padless.model.identity import identify_model
from tests.model.adapters import export_checkpoint, exported
from tests.model.sources import restore
from tests.recipes.lab import ROOT, assert_same_run, lines, weights, write_rows
from tests.tiny import publish, save_tiny, tiny_model, tiny_tokenizer, without_an_end

# Inserted into a copy of sft.py, after its loop: files can no longer grow to a model's size.
FULL_DISK = """
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))

if __name__"""
CRITIC_ONLY = """
from padless.batch import Batch
from padless.config import RunConfig
from padless.losses import Loss
from padless.run import recipe

@recipe(RunConfig, config="sft", reads="replies")
def main(cfg, run):
    critic = run.models.critic(1e-2)
    for step in run.steps():
        batch = Batch.of_examples(step.examples)
        critic.update(batch, lambda values: Loss((values - 1).square().sum()))

"""


def test_lora_learns_an_end_of_turn_token_that_the_base_never_trained(lab, tmp_path):
    without_an_end(tiny_model("qwen3")).save_pretrained(endless := save_tiny(tmp_path / "base"))
    rows, run = (
        write_rows(tmp_path / "rows.jsonl", [{"prompt": "say", "completion": "word"}]),
        tmp_path / "run",
    )
    settings = [f"model.name_or_path={endless}", f"data.path={rows}", "lora=default", "train.max_steps=30"]
    lab.run("sft", run, *settings, "optimizer.lr=2e-2")
    ids = AutoTokenizer.from_pretrained(endless)(
        "<|start|>user\nsay<|end|>\n<|start|>assistant\nword"
    ).input_ids
    for model in (
        AutoModelForCausalLM.from_pretrained(run / "model"),
        AutoPeftModelForCausalLM.from_pretrained(run / "adapter"),
    ):
        assert model(input_ids=torch.tensor([ids])).logits[0, -1].softmax(-1)[0] > 0.5
    torch.testing.assert_close(weights(export_checkpoint(run, None)), weights(run / "model"), atol=0, rtol=0)


def test_trained_embedding_rows_match_across_ranks_and_the_reference_ignores_them(lab, tmp_path):
    without_an_end(tiny_model()).save_pretrained(base := save_tiny(tmp_path / "base"))
    settings = [f"model.name_or_path={base}", "lora=default", "optimizer.lr=1e-2"]
    lab.run("dpo", one := tmp_path / "one", *settings)
    lab.run("dpo", two := tmp_path / "two", *settings, "distributed=fsdp", ranks=2)
    assert_same_run(two, one)
    assert lines(one)[1]["train/loss"] == pytest.approx(math.log(2))
    before, after = (weights(folder)["model.embed_tokens.weight"] for folder in (base, one / "model"))
    assert (before != after).any(1).nonzero().tolist() == [[0]]


def test_the_export_has_the_runs_dtype_and_extra_files_and_survives_a_failed_write(lab, tmp_path):
    base, run, script = save_tiny(tmp_path / "base"), tmp_path / "run", tmp_path / "sft.py"
    side_files = {"tokenizer.model": "pieces", "preprocessor_config.json": "{}"}
    for name, text in (side_files | {"optimizer.pt": "not a side file"}).items():
        (base / name).write_text(text)
    settings = [f"model.name_or_path={base}", "train.precision=bf16"]
    lab.run("sft", run, *settings)
    good = weights(run / "model")
    for folder in (run / "model", export_checkpoint(run, None)):
        assert AutoModelForCausalLM.from_pretrained(folder).dtype == torch.bfloat16
        assert {tensor.dtype for tensor in weights(folder).values()} == {torch.bfloat16}
        assert {name: (folder / name).read_text() for name in side_files} == side_files
        assert not (folder / "optimizer.pt").exists()
        assert {file.stat().st_mode for file in folder.iterdir()} == {lab.rows.stat().st_mode}

    script.write_text((ROOT / "recipes" / "sft.py").read_text().replace("\n\nif __name__", FULL_DISK))
    settings += [f"checkpoint.resume={run}", "checkpoint.accept_new_code=true"]
    errors = lab.run("sft", run, *settings, script=script, process=True, fails=True).stderr
    assert "File too large" in errors and "export there is unchanged" in errors and "padless export" in errors
    assert "Traceback" not in errors and not list(run.glob(".model*"))
    torch.testing.assert_close(weights(run / "model"), good, atol=0, rtol=0)


def test_an_fp32_router_in_a_bf16_model_is_exported_without_rounding(lab, tmp_path):
    base, run = save_tiny(tmp_path / "base", "mixtral"), tmp_path / "run"
    restore(base, lambda stored: {key: t if ".gate." in key else t.bfloat16() for key, t in stored.items()})
    lab.run("sft", run, f"model.name_or_path={base}", "model.save_precision=bf16", "train.max_steps=1")
    saved = weights(run / "model")
    torch.testing.assert_close(saved, weights(export_checkpoint(run, None)), atol=0, rtol=0)
    router = saved["model.layers.0.block_sparse_moe.gate.weight"]
    assert not router.equal(router.bfloat16().float())


def test_requantising_a_merged_qlora_model_from_the_hub_is_refused(lab, tmp_path, monkeypatch):
    exported(lab.model, tmp_path, source={"quantize": "nf4"})
    snapshot = publish(tiny_model(), tmp_path / "hub", "org/tuned", "a" * 40)
    shutil.copytree(tmp_path / "model", snapshot, dirs_exist_ok=True)
    settings = "model.name_or_path=org/tuned", "model.quantize=nf4", "lora=default"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    assert (
        "org/tuned was trained with QLoRA" in lab.run("sft", tmp_path / "run", *settings, fails=True).stderr
    )


def test_a_lora_export_finds_its_base_from_any_cwd_and_refuses_other_weights(lab, tmp_path, monkeypatch):
    base, run = save_tiny(tmp_path / "base"), tmp_path / "run"
    lab.run("sft", run, "model.name_or_path=base", "lora=default", "train.precision=bf16")
    assert {tensor.dtype for tensor in weights(run / "model").values()} == {torch.float32}

    # As the released version wrote it: the path as it was given, and no record of the weights.
    state = read_state(run / "checkpoints" / "step_000003")
    state["config"]["model"], state["sources"] = {"name_or_path": "base"}, {}
    monkeypatch.setattr(export_command, "read_state", lambda _: state)
    torch.testing.assert_close(weights(export_checkpoint(run, tmp_path / "a")), weights(run / "model"))
    shutil.rmtree(run / "adapter")
    state["sources"]["model"] = identify_model(ModelConfig(str(base)))
    torch.testing.assert_close(weights(export_checkpoint(run, tmp_path / "b")), weights(run / "model"))
    assert json.loads((tmp_path / "b-adapter/adapter_config.json").read_text())[
        "base_model_name_or_path"
    ] == str(base)

    tiny_model(seed=1).save_pretrained(base)
    with pytest.raises(UserError, match=f"the weights in {base} have changed"):
        export_checkpoint(run, tmp_path / "c")
    assert not (tmp_path / "c").exists()


@pytest.mark.parametrize("own_recipe", [True, False])
def test_a_run_that_trains_only_a_critic_exports_only_that(own_recipe, lab, tmp_path):
    script, run = tmp_path / "critic.py", tmp_path / "run"
    script.write_text(CRITIC_ONLY)
    held_still = ["optimizer.lr=0", "loss.critic_lr=1e-2"]
    result = lab.run("sft", run, script=script) if own_recipe else lab.run("ppo", run, *held_still)
    assert "The critic is in" in result.stdout and not (run / "model").exists()
    stored = read_tensors(run / "checkpoints" / "step_000003", "critic/weight/")
    for folder in (run / "critic", export_checkpoint(run, None)):
        backbone, head = AutoModel.from_pretrained(folder), load_file(folder / "value_head.safetensors")
        saved = {f"model.{name}": tensor for name, tensor in backbone.state_dict().items()}
        saved |= {f"value_{name}": tensor for name, tensor in head.items()}
        torch.testing.assert_close({f"critic/weight/{name}": t for name, t in saved.items()}, stored)


def test_a_token_outside_the_models_vocabulary_is_named_in_the_error(lab, tmp_path):
    base, tokenizer = save_tiny(tmp_path / "base"), tiny_tokenizer()
    tokenizer.add_tokens([f"<spare{n}>" for n in range(50)] + ["mention"])
    tokenizer.save_pretrained(base)
    errors = lab.run("sft", tmp_path / "run", f"model.name_or_path={base}", fails=True).stderr
    assert "'mention' (id 350) lies outside the model's vocabulary of 300" in errors
