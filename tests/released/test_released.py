"""A released version's runs resume with the commands that started them, and go on as they did there."""

import json
import sys
import tarfile
from pathlib import Path

import pytest
import torch

from padless.checkpoints.export_command import export_checkpoint
from tests.recipes.in_process import run_in_process
from tests.recipes.lab import ROOT, figures, lines, weights
from tests.released.make import RUNS


@pytest.fixture
def released(tmp_path):
    with tarfile.open(Path(__file__).with_name("format_1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def run(folder, *overrides, again=True, fails=False):
    facts = json.loads((folder / "run.json").read_text())
    command = [sys.executable, str(ROOT / "recipes" / f"{facts['recipe']}.py"), *facts["overrides"] * again]
    return run_in_process([*command, *overrides], folder.parent, fails)


def assert_goes_on_alike(actual, expected):
    """Far above another CPU's rounding, and far below what a step changes in the archive's model."""
    for line, wanted in zip(actual, expected, strict=True):
        assert {key: line[key] for key in wanted} == pytest.approx(wanted, rel=1e-3, abs=2e-5)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_goes_on_as_it_would_have(name, released):
    expected = figures(released / name)
    assert "after step 2" in run(released / name, f"checkpoint.resume={name}").stdout
    assert_goes_on_alike(figures(released / name), expected)
    assert (released / name / "model").is_dir()


def test_it_keeps_its_old_defaults_through_a_second_resume_and_a_branch(released):
    expected = figures(released / "ppo")
    run(released / "ppo", "checkpoint.resume=ppo", "train.max_steps=3")
    run(released / "ppo", "checkpoint.resume=ppo", "train.max_steps=4")
    assert_goes_on_alike(figures(released / "ppo")[4:], expected[4:])

    run(released / "dpo", "checkpoint.branch=dpo/checkpoints/step_000002", "hydra.run.dir=new", again=False)
    assert_goes_on_alike(figures(released / "new"), figures(released / "dpo")[3:])


def test_a_new_default_that_is_asked_for_and_other_tokens_are_named(released):
    errors = run(released / "grpo", "checkpoint.resume=grpo", "optimizer.lr=1e-6", fails=True).stderr
    assert "optimizer.lr was 1e-05, is 1e-06" in errors
    errors = run(released / "sft", "checkpoint.resume=sft", "scheduler.warmup_ratio=0.1", fails=True).stderr
    assert "scheduler.warmup_ratio was 0.0, is 0.1" in errors

    rows = released / "rows.jsonl"
    rows.write_text(rows.read_text().replace("Say", "Tell"))
    assert (
        "checkpoint.accept_new_data=true" in run(released / "sft", "checkpoint.resume=sft", fails=True).stderr
    )
    run(released / "sft", "checkpoint.resume=sft", "checkpoint.accept_new_data=true")
    assert lines(released / "sft")[-1]["step"] == 4


@pytest.mark.parametrize("name", ["sft", "sft_lora"])
def test_a_checkpoint_exports_the_model_that_the_run_goes_on_from(name, released, monkeypatch):
    monkeypatch.chdir(released)
    exported = weights(export_checkpoint(released / name, released / "exported"))
    run(released / name, f"checkpoint.resume={name}", "train.max_steps=2")
    torch.testing.assert_close(exported, weights(released / name / "model"), atol=0, rtol=0)
    assert exported.keys() == weights(released / "model").keys()
