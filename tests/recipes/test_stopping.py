"""However a run ends, it saves its last complete step and prints a command that continues from it."""

import signal

import pytest

from tests.recipes.lab import (
    ROOT,
    assert_identical,
    edited,
    finish,
    follow,
    lines,
    logged_steps,
    saved,
    wait_for,
)

UNSAVED = ["train.max_steps=5", "checkpoint.every=null", "eval.every=0"]


@pytest.fixture(scope="module")
def uninterrupted(lab, tmp_path_factory):
    lab.run("sft", run := tmp_path_factory.mktemp("uninterrupted") / "run", *UNSAVED)
    return run


@pytest.mark.parametrize(
    ("anchor", "line", "step"),
    [
        ("        batch = Batch", "        assert step.number < 4, 'a bug'\n", 3),
        ("\n\nif __name__", "        assert step.number < 4, 'a bug'\n", 4),  # after the step's only update
        ("\n\nif __name__", "        assert step.number < 1, 'a bug'\n", 1),
    ],
)
def test_a_bug_in_a_recipe_loses_no_step_and_may_be_fixed_before_resuming(
    anchor, line, step, lab, uninterrupted, tmp_path
):
    script, run = edited("sft", anchor, line + anchor, tmp_path), tmp_path / "run"
    result = lab.run("sft", run, *UNSAVED, script=script, fails=True)
    assert "a bug" in result.stderr and saved(run) == [f"step_{step:06d}"]
    edited("sft", anchor, anchor, tmp_path)
    follow(result.stdout, tmp_path)
    assert_identical(run, uninterrupted)


def test_an_exception_on_all_ranks_still_saves_a_checkpoint(lab, tmp_path):
    script = edited(
        "sft", "        batch = Batch", "        assert step.number < 3\n        batch = Batch", tmp_path
    )
    errors = lab.run("sft", tmp_path / "run", *UNSAVED, script=script, ranks=2, fails=True).stderr
    assert errors.count("AssertionError") == 1 and saved(tmp_path / "run") == ["step_000002"]


def test_weights_from_an_incomplete_step_are_saved_in_a_separate_folder(lab, tmp_path):
    anchor = "            step.log_update(update)\n"
    script = edited("sft", anchor, f"{anchor}            assert step.number < 2\n", tmp_path)
    result = lab.run("sft", tmp_path / "run", *UNSAVED, "train.minibatches=2", script=script, fails=True)
    assert not saved(tmp_path / "run")
    edited("sft", anchor, anchor, tmp_path)
    assert "during_step_2" in follow(result.stdout, tmp_path).stdout


@pytest.mark.parametrize("how", ["hang-up", "closed pipe"])
def test_losing_the_terminal_loses_no_step(how, lab, tmp_path):
    script, run = ROOT / "recipes" / "sft.py", tmp_path / "run"
    if how == "closed pipe":
        closing = "        if step.number == 3:\n            reader, writer = os.pipe()\n"
        closing += "            os.dup2(writer, 1)\n            os.close(reader)\n        batch = Batch"
        script = edited("sft", "        batch = Batch", f"        import os\n{closing}", tmp_path)
    process = lab.start("sft", run, *UNSAVED, "train.max_steps=999", "eval.every=1", script=script)
    if how == "hang-up":
        wait_for(lambda: logged_steps(run) >= 2, process)
        process.send_signal(signal.SIGHUP)
    assert finish(process, fails=True).stderr == ""
    assert 2 <= logged_steps(run) < 999 and saved(run) == [f"step_{logged_steps(run):06d}"]


def test_a_diverged_run_prints_a_command_to_restart_from_an_earlier_checkpoint(lab, tmp_path):
    poison = "        if step.number == 3 and cfg.optimizer.lr > 5e-4:\n"
    poison += "            next(iter(run.policy.weights.masters.values())).data.mul_(1e38)\n"
    script = edited("sft", "\n\nif __name__", f"{poison}\n\nif __name__", tmp_path)
    run, settings = (
        tmp_path / "run",
        [*UNSAVED, "checkpoint.every=2", "checkpoint.keep=1", "scheduler=constant"],
    )
    errors = lab.run("sft", run, *settings, script=script, fails=True).stderr
    assert saved(run) == ["step_000002", "step_000003"] and "Traceback" not in errors
    assert "optimizer.lr was 0.001, is 0.0001" in follow(errors, tmp_path).stdout
    (branch,) = tmp_path.glob("outputs/sft/*")
    assert [(line["step"], line["train/lr"]) for line in lines(branch)] == [
        (step, 1e-4) for step in (3, 4, 5)
    ]


@pytest.mark.parametrize("recipe", ["grpo", "ppo"])
def test_a_run_with_no_learning_signal_stops_and_names_the_cause_and_the_setting(recipe, lab, tmp_path):
    (zero := tmp_path / "zero.py").write_text("def reward(prompt, completion):\n    return 0\n")
    settings = [
        f"reward.path={zero}",
        "train.max_steps=21",
        "eval.max_examples=0",
        "rollout.max_new_tokens=2",
    ]
    result = lab.run(recipe, tmp_path / "run", *settings, "train.batch_size=1", fails=True)
    assert "truncated 100%  groups with equal rewards 100%" in result.stdout
    assert "The model is in" not in result.stdout
    assert (
        "20 steps have given the policy no learning signal" in result.stderr
        and "max_new_tokens from 2" in result.stderr
    )
    follow(result.stderr, tmp_path)
    assert lines(tmp_path / "run")[-1]["step"] == 21
