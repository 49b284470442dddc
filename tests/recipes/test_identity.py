"""What a resume compares with its checkpoint, and what a branch inherits from one."""

import json
import shutil
import sys

import pytest
import torch

from padless.errors import UserError
from tests.model.adapters import export_checkpoint
from tests.recipes.in_process import run_in_process
from tests.recipes.lab import ROOT, lines, read_metrics, weights
from tests.tiny import tiny_model


def test_a_resume_refuses_other_base_weights_but_accepts_a_moved_copy(lab, tmp_path):
    base, run = shutil.copytree(lab.model, tmp_path / "base"), tmp_path / "run"
    settings = ["lora=default", f"model.name_or_path={base}"]
    lab.run("sft", run, *settings)
    good, resume = weights(run / "model"), [f"checkpoint.resume={run}", "train.max_steps=4"]
    tiny_model(seed=1).save_pretrained(base)
    assert "have changed" in lab.run("sft", run, *settings, *resume, fails=True).stderr
    torch.testing.assert_close(weights(run / "model"), good, rtol=0, atol=0)
    shown = lab.run("sft", run, "lora=default", *resume).stdout
    assert "jumps from 0.00033 to 0.00023" in shown  # the cosine now spans four steps


def test_a_base_model_named_by_an_environment_variable_is_not_stored_and_export_asks_for_it(
    lab, tmp_path, monkeypatch
):
    base, run = shutil.copytree(lab.model, tmp_path / "private"), tmp_path / "run"
    monkeypatch.setenv("BASE", str(base))
    monkeypatch.setenv("RANK_OF_LORA", "2")
    lab.run(
        "sft", run, "lora=default", "model.name_or_path=${oc.env:BASE}", "lora.rank=${oc.env:RANK_OF_LORA}"
    )
    stored = [run / "run.json", run / "config.yaml", *run.glob("checkpoints/*/state.json")]
    assert len(stored) == 3 and not [path for path in stored if "private" in path.read_text()]
    with pytest.raises(UserError, match="Hub id with --base"):
        export_checkpoint(run, None)
    exported = export_checkpoint(run, None, base=str(base.rename(tmp_path / "moved")))
    torch.testing.assert_close(weights(exported), weights(run / "model"), rtol=0, atol=0)


def test_a_resume_refuses_an_edited_reward_unless_accepted_or_it_had_crashed(lab, tmp_path):
    reward, run = tmp_path / "mine.py", tmp_path / "run"
    settings = [f"reward.path={reward}", "eval.max_examples=0", "checkpoint.resume=auto"]
    reward.write_text("def reward(prompt, completion):\n    return len(completion)\n")
    lab.run("grpo", run, *settings, "train.max_steps=1")
    reward.write_text("def reward(prompt, completion):\n    return 1 / 0\n")
    errors = lab.run("grpo", run, *settings, fails=True).stderr
    assert "mine.py has changed" in errors and "checkpoint.accept_new_code=true" in errors
    assert (
        "ZeroDivisionError"
        in lab.run("grpo", run, *settings, "checkpoint.accept_new_code=true", fails=True).stderr
    )
    reward.write_text("def reward(prompt, completion):\n    return -1 - len(completion)\n")
    lab.run("grpo", run, *settings)
    assert [line["reward/mean"] > 0 for line in lines(run)] == [True, False, False]


def test_a_new_run_from_a_checkpoint_with_no_changes_repeats_the_later_steps(lab, tmp_path):
    settings = ["train.max_steps=4", "checkpoint.every=2", "eval.every=2"]
    lab.run("ppo", tmp_path / "run", *settings)
    before, start = (
        read_metrics(tmp_path / "run"),
        f"checkpoint.branch={tmp_path}/run/checkpoints/step_000002",
    )
    alone = [sys.executable, str(ROOT / "recipes/ppo.py"), start, "hydra.run.dir=branch"]
    assert f"add reward.path={lab.reward}" in run_in_process(alone, tmp_path, fails=True).stderr
    run_in_process([*alone, f"reward.path={lab.reward}"], tmp_path)
    assert read_metrics(tmp_path / "branch") == before[3:] and read_metrics(tmp_path / "run") == before
    assert before[-1]["train/kl"] != 0, "the reference is still the starting model"
    torch.testing.assert_close(
        *(weights(tmp_path / name / "model") for name in ("run", "branch")), rtol=0, atol=0
    )
    assert "lora.rank was 0" in lab.run("ppo", tmp_path / "lora", start, "lora=default", fails=True).stderr


def test_a_new_run_from_a_checkpoint_may_change_the_batch_size_mid_epoch(lab, tmp_path):
    settings = ["sampler=sequential", "train.max_steps=null", "checkpoint.every=1", "checkpoint.keep=null"]
    lab.run("sft", tmp_path / "run", *settings)
    branch = [f"checkpoint.branch={tmp_path}/run/checkpoints/step_000001", "train.batch_size=1"]
    lab.run("sft", tmp_path / "branch", *settings, *branch)
    rest = [line["padding/real_tokens"] for line in lines(tmp_path / "branch")]
    assert [sum(rest[:3]), *rest[3:]] == [line["padding/real_tokens"] for line in lines(tmp_path / "run")[2:]]
    shutil.rmtree(tmp_path / "run")
    lab.run("sft", tmp_path / "branch", *settings, *branch, "checkpoint.resume=auto", "train.epochs=2")
    assert lines(tmp_path / "branch")[-1]["step"] == 1 + 4 + 7


def test_an_environment_variable_is_never_stored_but_is_compared_on_resume(lab, tmp_path, monkeypatch):
    run, settings = tmp_path / "run", ["data.system_prompt=${oc.env:TOKEN}", "optimizer.lr=${oc.env:RATE}"]
    monkeypatch.setenv("TOKEN", "hunter2")
    monkeypatch.setenv("RATE", "0.00123")
    lab.run("sft", run, *settings, "logger=wandb", process=True)
    assert not [path for path in run.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    assert json.loads((run / "run.json").read_text())["config"]["data"]["system_prompt"] == "${oc.env:TOKEN}"
    assert lines(run)[1]["train/lr"] == 0.00123
    lab.run("sft", run, *settings, f"checkpoint.resume={run}")
    monkeypatch.setenv("RATE", "0.00456")
    errors = lab.run("sft", run, *settings, f"checkpoint.resume={run}", fails=True).stderr
    assert "optimizer.lr" in errors and "0.00456" not in errors


def test_a_new_run_from_a_checkpoint_on_other_data_drops_the_toy_defaults(lab, tmp_path):
    def run(recipe, *overrides, fails=False):
        return run_in_process(
            [sys.executable, str(ROOT / f"recipes/{recipe}.py"), *overrides], tmp_path, fails
        )

    run(
        "grpo",
        f"model.name_or_path={lab.model}",
        "loss=dapo",
        "train.max_steps=1",
        "eval.max_examples=0",
        "hydra.run.dir=a",
    )
    branch = [
        "checkpoint.branch=a",
        "data=file",
        f"data.path={lab.rows}",
        "train.max_steps=null",
        "hydra.run.dir=b",
    ]
    assert "Say what to reward" in run("grpo", *branch, fails=True).stderr
    assert "use its checkpoint's recipe, grpo" in run("dpo", *branch, fails=True).stderr
    run("grpo", *branch, "reward=f1", "rollout.max_new_tokens=2")
    assert [(line["step"], line["train/lr"]) for line in lines(tmp_path / "b")] == [(2, 1e-6)]


def test_adding_accept_new_data_does_not_change_the_auto_resume_folder(lab, tmp_path):
    command = lab.command("sft", tmp_path, "checkpoint.resume=auto")[:-1]
    run_in_process(command, tmp_path)
    assert "after step 3" in run_in_process([*command, "checkpoint.accept_new_data=true"], tmp_path).stdout
