"""`checkpoint.best` picks the saved model by one metric, and that model's value is the one reported."""

import pytest
import torch

from padless.api.training import Result
from padless.checkpoints.save import CheckpointManager
from padless.report.runs import find_runs
from tests.model.adapters import export_checkpoint
from tests.recipes.lab import lines, saved, weights, write_rows

# Training on one reply makes the first held-out row likelier at every step, and the others less likely.
LIKE, UNLIKE = {"prompt": "Say", "completion": "aaaa"}, {"prompt": "Say", "completion": "XYZW" * 9}


@pytest.fixture
def settings(tmp_path):
    train = write_rows(tmp_path / "train.jsonl", [LIKE] * 3)
    held_out = write_rows(tmp_path / "held_out.jsonl", [LIKE, UNLIKE, UNLIKE])
    schedule = ["optimizer.lr=0.03", "scheduler=constant", "eval.every=1", "checkpoint.keep=3"]
    return [f"data.path={train}", f"data.eval_path={held_out}", *schedule]


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_resume_that_changes_the_evaluation_evaluates_the_saved_checkpoints_again(
    lab, settings, tmp_path, ranks
):
    run, settings = tmp_path / "run", [*settings, "checkpoint.best=eval/loss"]
    lab.run("sft", whole := tmp_path / "whole", *settings, "train.max_steps=5")
    on_all = [line["eval/loss"] for line in lines(whole)]
    lab.run("sft", run, *settings, "eval.max_examples=1", ranks=ranks)
    assert len(saved(run)) == 3 and lines(run)[3]["eval/loss"] < min(on_all)

    shown = lab.run(
        "sft", run, *settings, "train.max_steps=5", f"checkpoint.resume={run}", ranks=ranks
    ).stdout
    assert [line["eval/loss"] for line in lines(run)[4:]] == pytest.approx(on_all[4:], rel=1e-3)
    best = on_all.index(min(on_all[1:]))
    assert best < 3
    assert Result.from_folder(run).figure == pytest.approx(on_all[best], rel=1e-3)
    assert f"Step {best} has the best" in shown and "starting model's was" not in shown


def test_adding_checkpoint_best_on_a_resume_reports_the_saved_models_metric(lab, settings, tmp_path):
    lab.run("sft", run := tmp_path / "run", *settings)
    lab.run(
        "sft", run, *settings, "train.max_steps=4", "checkpoint.best=eval/loss", f"checkpoint.resume={run}"
    )
    losses = [line["eval/loss"] for line in lines(run)]
    assert min(losses[1:3]) < min(losses[3:])  # of steps that have no checkpoint
    assert Result.from_folder(run).figure == find_runs([run])[0].headline.value == min(losses[3:])


@pytest.mark.parametrize("damaged", [[1], [1, 2, 3, 4]])
def test_with_damaged_checkpoints_the_best_intact_or_else_the_last_step_is_exported(
    lab, settings, tmp_path, monkeypatch, damaged
):
    def save_and_damage(self, step, state, *arguments):
        save(self, step, state, *arguments)
        self.best_metrics()  # so the damage comes after the run has read the file
        if step in damaged and "eval/loss" in state["progress"]["metrics"]:
            (self.folder / f"step_{step:06d}/state.json").write_text("{")

    run, held_out = tmp_path / "run", write_rows(tmp_path / "unlike.jsonl", [UNLIKE])
    settings = [*settings, f"data.eval_path={held_out}", "train.max_steps=4"]
    lab.run("sft", intact := tmp_path / "intact", *settings, "checkpoint.every=1")
    losses = [line["eval/loss"] for line in lines(intact)[1:]]
    assert losses == sorted(losses)

    save = CheckpointManager.save
    monkeypatch.setattr(CheckpointManager, "save", save_and_damage)
    lab.run("sft", run, *settings, "checkpoint.keep=1", "checkpoint.best=eval/loss")
    step = 2 if damaged == [1] else 4
    expected = export_checkpoint(intact / f"checkpoints/step_{step:06d}", tmp_path / "expected")
    torch.testing.assert_close(weights(run / "model"), weights(expected), rtol=0, atol=0)
