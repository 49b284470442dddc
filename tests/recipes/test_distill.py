"""The distillation recipe, end to end."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from padless.logging.headline import read_headline
from padless.selftest import oracle
from tests.building import sequence
from tests.recipes.lab import ROWS, assert_same_run, lines, write_rows
from tests.tiny import VOCABULARY, save_tiny, tiny_model


def oracle_loss(student, teacher, name):
    """Return the mean divergence on the first three rows, without the teacher's padded vocabulary."""
    tokenizer, models = (
        AutoTokenizer.from_pretrained(student),
        [AutoModelForCausalLM.from_pretrained(each) for each in (student, teacher)],
    )
    models[1].lm_head.weight.data = models[1].lm_head.weight.data[:VOCABULARY]
    texts = [
        (f"<|start|>user\n{row['prompt']}<|end|>\n<|start|>assistant\n", f"{row['completion']}<|end|>")
        for row in ROWS[:3]
    ]
    rows = [oracle.divergences(*models, sequence(*map(tokenizer.encode, pair)), name) for pair in texts]
    return torch.cat(rows).mean().item()


def test_off_policy_loss_with_lora_on_two_ranks_matches_the_reference(lab, tmp_path):
    settings = ["on_policy=false", "loss=forward_kl", "lora=default", "sampler=sequential"]
    lab.run("distill", run := tmp_path / "run", *settings, "microbatch.max_tokens=40", ranks=2)
    first, second, *_, last = lines(run)
    before, after = (oracle_loss(each, lab.teacher, "forward_kl") for each in (lab.model, run / "model"))
    assert [first["eval/loss"], second["train/loss"], last["eval/loss"]] == pytest.approx(
        [before, before, after], rel=1e-4
    )
    assert after < before


@pytest.mark.parametrize("loss", ["jsd", "sampled_kl"])
def test_on_policy_training_on_two_ranks_matches_one_process_with_global_padding(loss, lab, tmp_path):
    settings = [f"loss={loss}", "train.minibatches=2", "train.max_steps=2", "rollout.temperature=0.8"]
    lab.run("distill", one := tmp_path / "one", *settings, "padding=global")
    lab.run("distill", two := tmp_path / "two", *settings, "microbatch.max_tokens=40", ranks=2)
    assert_same_run(two, one)
    assert {"rollout/length", "eval/loss"} <= lines(one)[-1].keys()
    assert not [key for line in lines(one) for key in line if "reward" in key]
    assert {sample["reward"] for sample in lines(one, "samples.jsonl")} == {None}


def test_a_run_in_an_environment_resumes_only_with_the_same_teacher(lab, tmp_path):
    (game := tmp_path / "game.py").write_text(
        "class Environment:\n    def reset(self, **row):\n        pass\n\n"
        "    def step(self, reply):\n        return 'Again', 0.0, False\n"
    )
    teacher = shutil.copytree(lab.teacher, tmp_path / "teacher")
    settings = [
        "env=text",
        f"env.path={game}",
        "env.max_turns=2",
        "rollout.stop=[e,a,' ']",
        "rollout.max_new_tokens=40",
    ]
    settings += [
        "train.max_steps_without_signal=1",
        "train.max_steps=2",
        "train.batch_size=2",
        "eval.max_examples=1",
    ]
    lab.run("distill", whole := tmp_path / "whole", *settings, "eval.every=1")
    assert lines(whole)[-1]["rollout/turns"] > 1
    assert "eval/reward" in lines(whole)[-1] and read_headline(whole).key == "eval/loss"

    lab.run("distill", run := tmp_path / "run", *settings, "train.max_steps=1")
    resume = [*settings, f"checkpoint.resume={run}", f"teacher.name_or_path={teacher}"]
    tiny_model("qwen3", seed=2).save_pretrained(teacher)
    assert f"the teacher in {teacher} has changed" in lab.run("distill", run, *resume, fails=True).stderr
    shutil.copytree(lab.teacher, teacher, dirs_exist_ok=True)
    lab.run("distill", run, *resume)
    assert_same_run(run, whole)


def test_eval_only_works_on_prompts_without_answers(lab, tmp_path):
    path = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Name a city."}])
    lab.run("distill", tmp_path / "run", f"data.path={path}", "data.eval_path=null", "eval_only=true")
    assert lines(tmp_path / "run")[0]["eval/loss"] > 0


def test_a_teacher_with_another_tokenizer_a_short_context_or_the_students_weights_is_refused(lab, tmp_path):
    other = shutil.copytree(lab.teacher, tmp_path / "other")
    tokens = json.loads((other / "tokenizer.json").read_text())
    ids = tokens["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokens))
    short = save_tiny(tmp_path / "short", seed=1, max_position_embeddings=20)
    teachers = {
        other: "different tokenizer",
        short: "Set data.max_length=20",
        lab.model: "has the student's own weights",
    }
    for teacher, message in teachers.items():
        settings = f"teacher.name_or_path={teacher}", "lora=default"
        assert message in lab.run("distill", tmp_path / "run", *settings, fails=True).stderr
