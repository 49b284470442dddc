"""Multimodal checkpoints train on text, and are exported with their vision towers."""

import shutil

import pytest
import torch
from transformers import AutoModel, AutoModelForImageTextToText, AutoModelForSequenceClassification

from padless.batch import Sequence
from padless.checkpoints.load import read_tensors
from padless.selftest import oracle
from tests.checkpoints.test_export import identical, other_files, towers
from tests.model.adapters import export_checkpoint
from tests.model.sources import read, save_multimodal, stored
from tests.recipes.lab import ROWS, lines, write_rows
from tests.tiny import tiny_tokenizer


def oracle_loss(folder):
    tokenizer, sequences = tiny_tokenizer(), []
    for row in ROWS[:3]:
        prompt = tokenizer.encode(f"<|start|>user\n{row['prompt']}<|end|>\n<|start|>assistant\n")
        ids = prompt + tokenizer.encode(f"{row['completion']}<|end|>")
        sequences.append(Sequence(torch.tensor(ids, dtype=torch.int32).numpy(), len(prompt)))
    return oracle.sft(AutoModelForImageTextToText.from_pretrained(folder), sequences).item()


@pytest.mark.parametrize(
    ("family", "lora", "ranks"),
    [
        ("qwen3_vl", "none", None),
        ("mistral3", "none", 2),
        ("qwen3_5", "none", 2),
        ("qwen3_vl_moe", "default", 2),
    ],
)
def test_the_export_keeps_the_original_files_and_reproduces_the_final_eval_loss(
    family, lora, ranks, lab, tmp_path
):
    base, run = save_multimodal(tmp_path / "base", family), tmp_path / "run"
    rows = write_rows(
        tmp_path / "rows.jsonl", [{k: row[k] for k in ("prompt", "completion")} for row in ROWS[:3]]
    )
    settings = [f"model.name_or_path={base}", f"data.path={rows}", f"data.eval_path={rows}", f"lora={lora}"]
    result = lab.run(
        "sft",
        run,
        *settings,
        "optimizer.weight_decay=0.1",
        *(["distributed=fsdp"] if ranks else []),
        ranks=ranks,
    )
    assert "shared_prefix" in result.stdout
    first, *_, last = (line["eval/loss"] for line in lines(run) if "eval/loss" in line)
    assert [first, last] == pytest.approx(
        [oracle_loss(base), oracle_loss(run / "model")], rel=1e-4
    ) and last < first
    assert stored(run / "model").keys() == stored(base).keys()
    identical(towers(run / "model"), towers(base))
    assert other_files(run / "model") == other_files(base)

    if lora == "none":  # a checkpoint of full training needs no source
        shutil.rmtree(base)
    identical(stored(again := export_checkpoint(run, None)), stored(run / "model"))
    assert other_files(again) == other_files(run / "model")


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("mistral3", "default"),
        ("qwen3_vl", "none"),
        ("qwen3_5", "none"),
    ],
)
def test_ppos_sampled_and_scored_logprobs_agree_and_its_critic_keeps_the_vision_tower(
    family, lora, lab, tmp_path
):
    base, run = save_multimodal(tmp_path / "base", family), tmp_path / "run"
    lab.run("ppo", run, f"model.name_or_path={base}", f"lora={lora}", "train.max_steps=1")
    assert lines(run)[1]["rollout/logprob_gap"] < 1e-4
    critic, found = AutoModel.from_pretrained(run / "critic", output_loading_info=True)
    assert not any(found.values()) and read(run / "critic/config.json")["architectures"] == [
        type(critic).__name__
    ]
    identical(towers(run / "critic"), towers(base))


def test_a_reward_model_exports_the_multimodal_model_with_a_score_head(lab, tmp_path):
    base, run = save_multimodal(tmp_path / "base", "qwen3_5"), tmp_path / "run"
    lab.run("reward_model", run, f"model.name_or_path={base}", "train.max_steps=1")
    model, found = AutoModelForSequenceClassification.from_pretrained(run / "model", output_loading_info=True)
    assert not any(found.values()) and read(run / "model/config.json")["architectures"] == [
        type(model).__name__
    ]
    assert stored(run / "model").keys() ^ stored(base).keys() == {"lm_head.weight", "score.weight"}
    trained = read_tensors(run / "checkpoints/step_000001", "policy/weight/model.")
    identical(model.score.weight.data, trained["policy/weight/model.score.weight"])
    identical(
        model.get_input_embeddings().weight.data, trained["policy/weight/model.model.embed_tokens.weight"]
    )
