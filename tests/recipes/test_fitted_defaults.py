"""Defaults that depend on the data or the model, and runs that stop when a default does not fit."""

import json
import shutil

import pytest
import yaml

from tests.recipes.in_process import run_in_process
from tests.recipes.lab import ROWS, lines, write_rows


@pytest.fixture
def run(lab, tmp_path):
    """A function that runs a recipe without the lab's overrides, and returns its config or its error."""

    def run(recipe, name, rows, *overrides, fails=False):
        path = write_rows(tmp_path / "rows.jsonl", rows)
        command = [*lab.command(recipe, tmp_path)[:2], f"model.name_or_path={lab.model}", "data=file"]
        command += [f"data.path={path}", f"hydra.run.dir={name}", *overrides]
        result = run_in_process(command, tmp_path, fails)
        return result.stderr if fails else yaml.safe_load((tmp_path / name / "config.yaml").read_text())

    return run


def test_the_default_batch_is_smaller_on_little_data_and_a_resume_keeps_it(run, tmp_path):
    def size(name, count, *overrides):
        rows = [ROWS[0] | {"prompt": str(n)} for n in range(count)]
        return run("sft", name, rows, *overrides)["train"]["batch_size"]

    assert size("little", 330, "dry_run=true", "train.epochs=4") == 16
    assert len(lines(tmp_path / "little")) == 4 * 21
    assert size("chosen", 330, "dry_run=true", "train.batch_size=128") == 128
    assert size("run", 9) == size("run", 9, "checkpoint.resume=run", "train.max_steps=3") == 8


def test_kto_weighs_the_rarer_label_up_unless_a_weight_is_given(run):
    def weights(name, labels, *overrides):
        loss = run("kto", name, [ROWS[0] | {"label": label} for label in labels], *overrides)["loss"]
        return loss["desirable_weight"], loss["undesirable_weight"]

    assert weights("rare", [1, 0, 0, 0], "dry_run=true") == (3, 1)
    assert weights("given", [1, 0, 0, 0], "dry_run=true", "loss.undesirable_weight=0.5") == (1, 0.5)


def test_a_run_stops_if_the_default_max_new_tokens_truncates_reasoning(lab, run, tmp_path):
    (template := tmp_path / "thinking.jinja").write_text(
        "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n<think>{% endif %}"
    )
    settings = [f"data.chat_template={template}", "reward=f1", "eval_only=true"]
    # The form of a default, with a value that is quick to reach.
    errors = run("grpo", "default", ROWS[:3], *settings, "rollout.max_new_tokens=${default:4}", fails=True)
    assert "100% of the replies were still reasoning" in errors and "rollout.max_new_tokens=4" in errors
    run("grpo", "given", ROWS[:3], *settings, "rollout.max_new_tokens=4")
    assert lines(tmp_path / "given")[0]["eval/truncated"] == 1


@pytest.mark.parametrize("resumes", [False, True])
def test_resampled_batches_count_towards_the_epochs(lab, tmp_path, resumes):
    (tied := tmp_path / "tied.py").write_text("def reward(completion):\n    return 1.0\n")
    settings = ["loss=dapo", "loss.resample_rounds=1", f"reward.path={tied}", "train.max_steps=null"]
    lab.run("grpo", whole := tmp_path / "whole", *settings, "train.epochs=2")
    assert len(lines(whole, "samples.jsonl")) == 2 * len(ROWS) * 3
    assert [(line["step"], "eval/reward" in line) for line in lines(whole)][-2:] == [(2, False), (3, True)]
    if resumes:
        for epochs in (1, 1, 2):  # the first overshoots its epoch by a batch
            lab.run("grpo", tmp_path / "cut", *settings, f"train.epochs={epochs}", "checkpoint.resume=auto")
        assert lines(tmp_path / "cut", "samples.jsonl") == lines(whole, "samples.jsonl")


@pytest.mark.parametrize(
    ("saved", "settings"),
    [("model", []), ("adapter", ["lora=default"]), ("model", ["model.add_tokens=[city]"])],
)
def test_eval_only_takes_a_runs_starting_model_as_its_reference(lab, tmp_path, saved, settings):
    start = shutil.copytree(lab.model, tmp_path / "start")
    lab.run("dpo", trained := tmp_path / "run", f"model.name_or_path={start}", *settings)
    scoring = [f"model.name_or_path={trained / saved}", "eval_only=true"]
    lab.run("dpo", scored := tmp_path / "scored", *scoring, "reward=none")
    assert lines(scored)[0]["eval/margin"] == pytest.approx(lines(trained)[-1]["eval/margin"], rel=1e-2)
    ours, theirs = (json.loads((folder / "run.json").read_text()) for folder in (scored, trained))
    assert ours["held_out_rows"] == theirs["held_out_rows"]
    if saved == "model":
        shutil.rmtree(start)
        assert "has moved" in lab.run("dpo", tmp_path / "lost", *scoring, "reward=none", fails=True).stderr
        lab.run("dpo", rewarded := tmp_path / "rewarded", *scoring)
        assert "eval/reward" in lines(rewarded)[0] and "eval/loss" not in lines(rewarded)[0]
