"""`model.quantize` and `model.add_tokens`, end to end."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from padless.batch import Sequence
from padless.selftest import oracle
from tests.model.adapters import export_checkpoint, with_peft
from tests.recipes.lab import ROWS, assert_same_run, lines, weights, write_rows
from tests.tiny import VOCABULARY

pytest.importorskip("bitsandbytes")
QLORA = "model.quantize=nf4", "lora=default", "optimizer.lr=1e-2"
THINKING = [
    {"prompt": row["prompt"][:20], "rejected": "no"}
    | dict.fromkeys(("completion", "chosen"), f"<think>{n}</think>a")
    for n, row in enumerate(ROWS[:3])
]


@pytest.fixture
def thinking(tmp_path):
    rows = write_rows(tmp_path / "thinking.jsonl", THINKING)
    return "model.add_tokens=['<think>','</think>']", f"data.path={rows}", f"data.eval_path={rows}"


def test_the_export_reproduces_the_final_eval_loss(lab, thinking, tmp_path):
    lab.run("sft", run := tmp_path / "run", *QLORA, *thinking, "train.gradient_checkpointing=true")
    tokenizer, sequences = AutoTokenizer.from_pretrained(run / "model"), []
    for row in THINKING:
        prompt = tokenizer.encode(f"<|start|>user\n{row['prompt']}<|end|>\n<|start|>assistant\n")
        ids = prompt + tokenizer.encode(f"{row['completion']}<|end|>")
        assert VOCABULARY + 1 in ids
        sequences.append(Sequence(torch.tensor(ids, dtype=torch.int32).numpy(), len(prompt)))
    first, *_, last = (line["eval/loss"] for line in lines(run) if "eval/loss" in line)
    for model in (AutoModelForCausalLM.from_pretrained(run / "model"), with_peft(run / "adapter")):
        assert oracle.sft(model, sequences).item() == pytest.approx(last, rel=1e-5)
    assert last < first
    torch.testing.assert_close(weights(export_checkpoint(run, None)), weights(run / "model"), atol=0, rtol=0)

    again = lab.run("sft", tmp_path / "again", *QLORA, f"model.name_or_path={run / 'model'}", fails=True)
    assert f"model.name_or_path={run / 'adapter'}" in again.stderr and "Traceback" not in again.stderr


def test_ppo_on_two_ranks_matches_one_process_with_global_padding(lab, thinking, tmp_path):
    settings = *QLORA, *thinking, "train.max_steps=2", "loss.beta=0.1"
    lab.run("ppo", one := tmp_path / "one", *settings, "padding=global")
    lab.run("ppo", two := tmp_path / "two", *settings, "distributed=fsdp", ranks=2)
    assert_same_run(two, one)
    torch.testing.assert_close(weights(two / "critic"), weights(one / "critic"), atol=2e-5, rtol=0)
    _, first, second = lines(one)
    assert first["train/kl"] == 0 != second["train/kl"]  # the reference is the quantised base
    assert max(first["rollout/logprob_gap"], second["rollout/logprob_gap"]) < 1e-4


def test_a_reward_models_export_reproduces_the_final_eval_loss(lab, thinking, tmp_path):
    lab.run("reward_model", run := tmp_path / "run", *QLORA, *thinking)
    tokenizer = AutoTokenizer.from_pretrained(run / "model")
    model = AutoModelForSequenceClassification.from_pretrained(run / "model")

    def score(row, side):
        turns = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[side]}]
        return model(**tokenizer.apply_chat_template(turns, return_tensors="pt")).logits.item()

    losses = [math.log1p(math.exp(score(row, "rejected") - score(row, "chosen"))) for row in THINKING]
    assert sum(losses) / 3 == pytest.approx(lines(run)[-1]["eval/loss"], rel=1e-4)


def test_a_student_in_4_bits_learns_from_its_own_unquantised_weights(lab, tmp_path):
    settings = *QLORA, f"teacher.name_or_path={lab.model}", "on_policy=false", "optimizer.lr=1e-3"
    lab.run("distill", run := tmp_path / "run", *settings)
    assert 0 < lines(run)[-1]["eval/loss"] < lines(run)[0]["eval/loss"]
