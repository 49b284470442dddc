"""A fraction of an epoch is a whole number of steps, to every part of a run."""

import math

import pytest

from tests.recipes.lab import assert_identical, lines, saved

BY_EPOCHS = ["train.max_steps=null", "checkpoint.every=100", "checkpoint.keep=null", "checkpoint.resume=auto"]


def test_fractional_epochs_round_up_and_can_be_extended_or_branched(lab, tmp_path):
    # The 7 rows make 3 batches, so 1.5 epochs are 4.5 steps.
    lab.run("sft", tmp_path / "steps", "train.max_steps=5", "scheduler=linear")
    lab.run("sft", tmp_path / "epochs", *BY_EPOCHS, "train.epochs=1.5", "scheduler=linear")
    assert_identical(tmp_path / "epochs", tmp_path / "steps")

    for epochs in (0.01, 0.5):
        lab.run("sft", tmp_path / "short", *BY_EPOCHS, f"train.epochs={epochs}")
    assert saved(tmp_path / "short") == ["step_000001", "step_000002"]
    # 6 of the 7 rows are used. In batches of 1, 1.25 epochs end after 9 rows.
    branch = [f"checkpoint.branch={tmp_path / 'short'}", "train.batch_size=1", "train.epochs=1.25"]
    lab.run("sft", tmp_path / "branch", *BY_EPOCHS, *branch)
    assert [line["step"] for line in lines(tmp_path / "branch")] == [3, 4, 5]


@pytest.mark.parametrize(("epochs", "steps"), [(1.1, 55), (0.25, 13)])
def test_a_rounding_error_adds_no_step(epochs, steps, lab, tmp_path):
    assert math.ceil(1.1 * 50) == 56
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "a", "completion": "b"}\n' * 50)
    settings = [f"data.path={rows}", "train.batch_size=1", "train.max_steps=null", f"train.epochs={epochs}"]
    assert f"{steps} steps" in lab.run("sft", tmp_path / "run", *settings, "dry_run=true").stdout
