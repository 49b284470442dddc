"""Runs of earlier commits resume and export, and those commits' recipes give the same metrics.

`make.py` made the archives, each with the code of its commit.
"""

import json
import sys
import tarfile
from pathlib import Path

import pytest
import torch

from padless.run import load_recipe
from tests.model.adapters import export_checkpoint
from tests.recipes.in_process import run_in_process
from tests.recipes.lab import ROOT, lines, read_metrics, weights
from tests.released.make import RUNS

HERE = Path(__file__).parent
COPIED_RECIPES = sorted((HERE / "ba433a6_recipes").glob("*.py"))
# CHANGELOG.md's settings for the defaults that have changed since ba433a6, where they affect these runs.
DEFAULTS_OF_BA433A6 = {"kto": ["loss.desirable_weight=1"]}


def extract(commit, folder):
    with tarfile.open(HERE / f"{commit}.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Python 3.11.4 added it
        archive.extractall(folder)
    return folder


@pytest.fixture
def released(tmp_path):
    return extract("84d3c11", tmp_path)


def read_run_json(folder):
    return json.loads((folder / "run.json").read_text())


def rerun(folder, *overrides, repeat_overrides=True, fails=False):
    """Run the current version of the recipe that made `folder`, by default with the same command line."""
    metadata = read_run_json(folder)
    original = metadata["overrides"] if repeat_overrides else []
    command = [sys.executable, str(ROOT / "recipes" / f"{metadata['recipe']}.py"), *original, *overrides]
    return run_in_process(command, folder.parent, fails)


def assert_same_metrics(actual, expected):
    """Compare two logs, with a tolerance far above another CPU's rounding and far below one step's effect."""
    for line, wanted in zip(actual, expected, strict=True):
        assert {key: line[key] for key in wanted} == pytest.approx(wanted, rel=1e-3, abs=2e-5)


@pytest.mark.parametrize(("commit", "name"), [(commit, name) for commit in RUNS for name in RUNS[commit]])
def test_a_run_from_an_earlier_release_resumes_and_logs_the_same_metrics_as_that_release(
    commit, name, tmp_path
):
    run = extract(commit, tmp_path) / name
    expected = read_metrics(run)
    assert "after step 2" in rerun(run, f"checkpoint.resume={name}").stdout
    assert_same_metrics(read_metrics(run), expected)
    assert (run / "model").is_dir()


@pytest.mark.parametrize("script", COPIED_RECIPES, ids=lambda script: script.stem)
def test_an_earlier_releases_recipe_script_still_runs_and_logs_the_same_metrics(script, tmp_path):
    run = extract("ba433a6", tmp_path) / script.stem
    metadata = read_run_json(run)
    overrides = [
        *(override for override in metadata["overrides"] if not override.startswith("hydra.")),
        *DEFAULTS_OF_BA433A6.get(script.stem, []),
        f"train.batch_size={metadata['config']['train']['batch_size']}",
        "data.compat_version=1",
    ]
    run_in_process([sys.executable, str(script), *overrides, "hydra.run.dir=copy"], tmp_path)
    assert_same_metrics(read_metrics(tmp_path / "copy"), read_metrics(run))


def test_an_earlier_releases_recipe_yaml_still_resolves_its_defaults():
    flags = [f"--config-dir={HERE / 'ba433a6_recipes'}", "--config-name=copied_grpo"]
    setup = load_recipe("grpo").configure([*flags, "lora=default"])
    assert (setup.cfg.optimizer.lr, setup.cfg.train.batch_size) == (1e-4, 4)


def test_an_old_runs_defaults_survive_two_resumes_and_a_new_run_from_its_checkpoint(released):
    expected = read_metrics(released / "ppo")
    rerun(released / "ppo", "checkpoint.resume=ppo", "train.max_steps=3")
    rerun(released / "ppo", "checkpoint.resume=ppo", "train.max_steps=4")
    assert_same_metrics(read_metrics(released / "ppo")[4:], expected[4:])

    branch = ["checkpoint.branch=dpo/checkpoints/step_000002", "hydra.run.dir=new"]
    rerun(released / "dpo", *branch, repeat_overrides=False)
    assert_same_metrics(read_metrics(released / "new"), read_metrics(released / "dpo")[3:])


def test_a_resume_refuses_a_changed_setting_or_changed_data_and_names_it(released):
    errors = rerun(released / "grpo", "checkpoint.resume=grpo", "optimizer.lr=1e-6", fails=True).stderr
    assert "optimizer.lr was 1e-05, is 1e-06" in errors
    errors = rerun(released / "sft", "checkpoint.resume=sft", "scheduler.warmup_ratio=0.1", fails=True).stderr
    assert "scheduler.warmup_ratio was 0.0, is 0.1" in errors

    rows = released / "rows.jsonl"
    rows.write_text(rows.read_text().replace("Say", "Tell"))
    errors = rerun(released / "sft", "checkpoint.resume=sft", fails=True).stderr
    assert "checkpoint.accept_new_data=true" in errors
    rerun(released / "sft", "checkpoint.resume=sft", "checkpoint.accept_new_data=true")
    assert lines(released / "sft")[-1]["step"] == 4


@pytest.mark.parametrize(
    ("commit", "name"),
    [*((commit, name) for commit in RUNS for name in ("sft", "sft_lora")), ("ba433a6", "reward_model")],
)
def test_a_checkpoint_exports_the_weights_that_a_resume_starts_from(commit, name, tmp_path, monkeypatch):
    monkeypatch.chdir(extract(commit, tmp_path))
    # ba433a6 recorded the base's absolute path, which is gone. A LoRA export needs the base.
    base = "model" if (commit, name) == ("ba433a6", "sft_lora") else None
    exported = weights(export_checkpoint(tmp_path / name, tmp_path / "exported", base=base))
    rerun(tmp_path / name, f"checkpoint.resume={name}", "train.max_steps=2")
    torch.testing.assert_close(exported, weights(tmp_path / name / "model"), atol=0, rtol=0)
    assert exported.keys() - {"score.weight"} == weights(tmp_path / "model").keys()
