"""`checkpoint.best` picks the saved model by one metric, and that model's value is the one reported."""

import pytest

from padless.api.training import Result
from padless.report.runs import find_runs
from tests.recipes.lab import lines, saved, write_rows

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
