"""A killed run loses no more than the steps since its checkpoint."""

import errno
import json
import os
import random
import shlex
import signal
import sys
import time
from unittest import mock

import pytest
import torch

from padless.run import loop
from tests.recipes.forked import FORK_RANKS, Forked
from tests.recipes.in_process import run_in_process
from tests.recipes.lab import (
    assert_identical,
    assert_same_run,
    finish,
    lines,
    logged_steps,
    saved,
    wait_for,
    weights,
)

FULL_DISK = """
import resource, runpy, sys

sys.dont_write_bytecode = True
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
LONG = ["train.max_steps=14", "checkpoint.every=2", "eval.every=3", "scheduler=cosine"]


@pytest.mark.parametrize("recipe", ["sft", "ppo"])
def test_a_run_resumes_exactly_after_sigkill_at_any_moment(recipe, lab, tmp_path):
    lab.run(recipe, tmp_path / "uninterrupted", *LONG)
    run, rng = tmp_path / "killed", random.Random(0)
    moments = [
        (lambda: logged_steps(run) >= 1, 0),  # before the first checkpoint
        (lambda: saved(run) and any(run.glob("checkpoints/.partial/tensors/*")), 0),
        (lambda: logged_steps(run) >= 6, rng.uniform(0, 0.1)),
        (lambda: logged_steps(run) >= 9, rng.uniform(0, 0.1)),
    ]
    for has_come, delay in moments:
        process = lab.start(recipe, run, *LONG, "checkpoint.resume=auto")
        wait_for(has_come, process)
        time.sleep(delay)
        process.kill()
        process.communicate()
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"step": 1')  # a line that the kill tore
    assert "resumed" in lab.run(recipe, run, *LONG, f"checkpoint.resume={run}").stdout
    assert_identical(run, tmp_path / "uninterrupted")
    assert saved(run) == ["step_000012", "step_000014"]


@pytest.mark.parametrize(
    ("number", "launch"),
    [(signal.SIGINT, None), (signal.SIGTERM, "--nproc 2")],
)
def test_a_signal_in_a_long_step_saves_the_last_complete_step(number, launch, lab, tmp_path):
    settings, run = ["train.max_steps=6", "checkpoint.every=null", "eval.every=4"], tmp_path / "stopped"
    lab.run("grpo", tmp_path / "uninterrupted", *settings)
    process = lab.start("grpo", run, *settings, launch=launch)
    wait_for(lambda: logged_steps(run) >= 2, process)
    (tmp_path / "slow").touch()
    wait_for((tmp_path / "waiting").exists, process)
    process.send_signal(number)
    started, result = time.monotonic(), finish(process, fails=True)
    assert time.monotonic() - started < 45, "it waited for the step"
    assert (result.returncode, result.stderr) == (128 + number, "")
    assert saved(run) == [f"step_{logged_steps(run):06d}"]

    (tmp_path / "slow").unlink()
    program, *arguments = shlex.split(result.stdout.splitlines()[-1])
    assert program == ("padless" if launch else "python")
    finish(
        Forked([sys.executable, *(["-m", "padless"] if launch else []), *arguments], tmp_path, **FORK_RANKS)
    )
    (assert_same_run if launch else assert_identical)(run, tmp_path / "uninterrupted")


def test_a_resume_may_change_the_ranks_padding_and_length_but_not_the_loss_or_data(lab, tmp_path):
    run, settings = tmp_path / "run", ["scheduler=constant", "eval.every=2", "train.max_steps=7"]
    lab.run("dpo", tmp_path / "uninterrupted", *settings)
    lab.run("dpo", run, *settings, "train.max_steps=4", ranks=2)
    before, resume = (run / "metrics.jsonl").read_text(), [*settings, f"checkpoint.resume={run}"]

    assert "already holds a run" in lab.run("dpo", run, *settings, fails=True).stderr
    refusal = lab.run("dpo", run, *resume, "loss.beta=0.5", "data.system_prompt=Hi", fails=True).stderr
    assert "loss.beta was 0.1, is 0.5" in refusal
    assert "the training data differs; data.system_prompt was None" in refusal
    assert (run / "metrics.jsonl").read_text() == before

    command = lab.command("dpo", run, *resume, "padding=global", "microbatch.max_tokens=500")
    run_in_process(command[:-1], tmp_path)  # without hydra.run.dir
    assert_same_run(run, tmp_path / "uninterrupted")
    assert not (tmp_path / "outputs").exists()


def test_a_full_disk_leaves_the_last_checkpoint_intact(lab, tmp_path):
    run, settings = (
        tmp_path / "run",
        ["scheduler=constant", "checkpoint.every=2", "eval.every=2", "checkpoint.keep=1"],
    )
    lab.run("sft", tmp_path / "uninterrupted", *settings, "train.max_steps=6")
    lab.run("sft", run, *settings, "train.max_steps=2")
    command = lab.command("sft", run, *settings, "train.max_steps=6", "checkpoint.resume=auto")
    (limited := tmp_path / "limited.py").write_text(FULL_DISK)
    errors = finish(Forked([command[0], str(limited), *command[1:]], tmp_path), fails=True).stderr
    assert "earlier checkpoints are intact" in errors and os.strerror(errno.EFBIG) in errors
    assert "Traceback" not in errors
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step_000002"]
    run_in_process(command, tmp_path)
    assert_identical(run, tmp_path / "uninterrupted")


def test_the_best_checkpoint_is_kept_and_any_can_be_exported(lab, tmp_path):
    run, other = tmp_path / "run", tmp_path / "other.jsonl"
    other.write_text(json.dumps({"prompt": "Unrelated", "completion": "Which 0123456789 QXZ"}))
    settings = ["optimizer.lr=2e-2", "eval.every=1", f"data.eval_path={other}", "scheduler=constant"]
    keeping = ["checkpoint.keep=1", "checkpoint.best=eval/loss"]
    shown = lab.run("sft", run, *settings, "train.max_steps=12", *keeping).stdout
    best = min(lines(run)[1:], key=lambda line: line["eval/loss"])["step"]
    assert best < 12
    assert saved(run) == [f"step_{best:06d}", "step_000012"]

    assert f"Step {best} has the best eval/loss" in shown
    export = [sys.executable, "-m", "padless", "export"]
    finish(Forked([*export, str(run / "checkpoints" / saved(run)[0]), "best"], tmp_path))
    torch.testing.assert_close(weights(run / "model"), weights(tmp_path / "best"), rtol=0, atol=0)
    lab.run(
        "sft", tmp_path / "scored", *settings, f"model.name_or_path={tmp_path / 'best'}", "eval_only=true"
    )
    assert lines(tmp_path / "scored")[0]["eval/loss"] == pytest.approx(
        lines(run)[best]["eval/loss"], rel=1e-6
    )
    assert "is not empty" in finish(Forked([*export, "run", "best"], tmp_path), fails=True).stderr


def test_a_reward_that_fails_on_one_rank_loses_no_step(lab, tmp_path):
    run = tmp_path / "run"
    process = lab.start("grpo", run, "train.max_steps=50", ranks=2)
    wait_for(lambda: logged_steps(run) >= 2, process)
    (tmp_path / "broken").touch()
    result = finish(process, fails=True)
    assert result.stderr.count("the reward is broken") == 1
    assert "Traceback" not in result.stderr
    assert saved(run) == [f"step_{logged_steps(run):06d}"]


def test_an_evaluation_that_crashes_does_not_cost_the_checkpoint_of_its_step(lab, tmp_path):
    def crash_after_step_0(rollouts, step, generate=loop.generate_held_out):
        if step:
            raise torch.OutOfMemoryError
        return generate(rollouts, step)

    lab.run("grpo", tmp_path / "uninterrupted")
    run = tmp_path / "run"
    with mock.patch.object(loop, "generate_held_out", crash_after_step_0):
        assert "Out of memory" in lab.run("grpo", run, fails=True).stderr
    assert saved(run) == ["step_000003"]
    lab.run("grpo", run, f"checkpoint.resume={run}")
    assert_identical(run, tmp_path / "uninterrupted")


def test_a_resume_without_a_checkpoint_overwrites_nothing(lab, tmp_path):
    run = tmp_path / "run"
    lab.run("sft", run, "checkpoint.every=0")
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    for folder, words in ((run, "has no checkpoint"), (run / "model", "the one with run.json")):
        assert words in lab.run("sft", folder, f"checkpoint.resume={folder}", fails=True).stderr
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before


def test_dpo_resumed_with_other_held_out_pairs_scores_them_afresh(lab, tmp_path):
    other = tmp_path / "other.jsonl"
    other.write_text(json.dumps({"prompt": "Another", "chosen": "yes", "rejected": "certainly not"}))
    lab.run("dpo", tmp_path / "run", "optimizer.lr=0")
    changes = ["checkpoint.resume=auto", "train.max_steps=4", f"data.eval_path={other}"]
    lab.run("dpo", tmp_path / "run", "optimizer.lr=0", *changes)
    assert lines(tmp_path / "run")[-1]["eval/margin"] == pytest.approx(0, abs=1e-5)
