"""LoRA, base models, evaluation and exports."""

import math
import sys

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.recipes.forked import Forked
from tests.recipes.lab import ROOT, finish, lines, weights, write_rows
from tests.tiny import save_tiny

# Inserted into a copy of grpo.py, after its loop.
INSPECTION = """
    import torch
    from transformers import AutoModelForCausalLM

    assert reference.weights is policy.weights
    unmodified = AutoModelForCausalLM.from_pretrained(cfg.model.name_or_path).state_dict()
    frozen = {n: p for n, p in policy.weights.module.model.named_parameters() if not p.requires_grad}
    assert len(frozen) == 20
    for name, parameter in frozen.items():
        assert parameter.cpu().equal(unmodified[name.replace(".base_layer", "")].bfloat16())
    assert {master.dtype for master in policy.weights.masters.values()} == {torch.float32}

if __name__"""
IDS = torch.arange(20)[None]


def logits(folder, adapter=None):
    model = AutoModelForCausalLM.from_pretrained(folder)
    return (PeftModel.from_pretrained(model, adapter) if adapter else model)(IDS).logits


def test_lora_keeps_the_base_frozen_and_exports_a_merged_model_and_an_adapter(lab, tmp_path):
    script, run = tmp_path / "inspected.py", tmp_path / "run"
    script.write_text((ROOT / "recipes" / "grpo.py").read_text().replace("\n\nif __name__", INSPECTION))
    settings = [
        "lora=default",
        "lora.target_modules=[q_proj,v_proj]",
        "train.precision=bf16",
        "optimizer.lr=1e-2",
    ]
    lab.run("grpo", run, *settings, script=script)
    assert lines(run)[1]["train/kl"] == 0 < lines(run)[-1]["train/kl"]

    before, after = weights(lab.model), weights(run / "model")
    assert {name.split(".")[-2] for name in before if not before[name].equal(after[name])} == {
        "q_proj",
        "v_proj",
    }
    torch.testing.assert_close(logits(run / "model"), logits(lab.model, run / "adapter"), atol=1e-4, rtol=0)

    export = [sys.executable, "-m", "padless", "export"]
    finish(Forked([*export, str(run)], tmp_path))
    torch.testing.assert_close(weights(run / "model_step_000003"), after, atol=0, rtol=0)
    (tmp_path / "adapter").write_text("mine")
    refused = finish(Forked([*export, str(run), "model"], tmp_path), fails=True)
    assert "adapter is not empty" in refused.stderr


@pytest.mark.parametrize("saved", ["[]", "[lm_head]"])
def test_dpo_from_an_sft_adapter_takes_it_as_the_reference(saved, lab, tmp_path):
    sft, dpo = tmp_path / "sft", tmp_path / "dpo"
    lab.run("sft", sft, "lora=default", f"lora.modules_to_save={saved}", "optimizer.lr=1e-2")
    assert not torch.allclose(logits(sft / "model"), logits(lab.model), atol=0.1)
    torch.testing.assert_close(logits(sft / "model"), logits(lab.model, sft / "adapter"), atol=1e-4, rtol=0)

    lab.run("dpo", dpo, "lora=default", f"model.name_or_path={sft / 'adapter'}", "optimizer.lr=0")
    assert lines(dpo)[1]["train/loss"] == pytest.approx(math.log(2))
    torch.testing.assert_close(logits(dpo / "model"), logits(sft / "model"), atol=1e-4, rtol=0)


def test_a_base_model_trained_with_a_chat_template_learns_to_end_its_turn(lab, tmp_path):
    base, run = save_tiny(tmp_path / "base", "gpt2", chat_template=None), tmp_path / "run"
    template = tmp_path / "template.jinja"  # its turns end with a token that the model does not declare
    template.write_text("{% for m in messages %}{{ m.content }}<|start|>{% endfor %}")
    rows = write_rows(
        tmp_path / "rows.jsonl", [{"prompt": f"say {n}", "completion": "word"} for n in range(3)]
    )
    data = [f"data.path={rows}", f"data.eval_path={rows}"]
    teaching = [f"data.chat_template={template}", "train.max_steps=40", "optimizer.lr=2e-2"]
    lab.run("sft", run, f"model.name_or_path={base}", *data, *teaching)

    tokenizer, model = (auto.from_pretrained(run / "model") for auto in (AutoTokenizer, AutoModelForCausalLM))
    chat = [{"role": "user", "content": "say 1"}]
    prompt = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    assert tokenizer.decode(model.generate(**prompt, max_new_tokens=20)[0]) == "say 1<|start|>word<|start|>"

    scoring = [
        *data,
        "eval_only=true",
        "reward=exact",
        "reward.path=null",
        "eval.samples=4",
        "eval.temperature=0.1",
    ]
    for name, folder in (("taught", run / "model"), ("untaught", base)):
        lab.run("grpo", tmp_path / name, f"model.name_or_path={folder}", *scoring)
    taught, untaught = (lines(tmp_path / name)[0] for name in ("taught", "untaught"))
    assert [taught[f"eval/{name}"] for name in ("reward", "pass@1", "pass@2", "pass@4")] == [1, 1, 1, 1]
    assert untaught["eval/pass@4"] == 0
    assert [row["completion"] for row in lines(tmp_path / "taught", "samples.jsonl")] == ["word"] * 12
    assert not (tmp_path / "taught" / "model").exists()


def test_a_model_that_cannot_be_packed_trains_and_says_why(lab, tmp_path):
    model = f"model.name_or_path={save_tiny(tmp_path / 'model', 'alibi')}"
    shown = lab.run("ppo", tmp_path / "auto", model).stdout
    assert "per_microbatch (auto; nothing faster, as its ALiBi biases" in shown
    assert "plain decoder" in shown and "fast decoder: its ALiBi biases" in shown
    assert lines(tmp_path / "auto")[1]["rollout/logprob_gap"] < 1e-4
