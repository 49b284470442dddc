"""Users' changes to a recipe's loop or loss either work, or stop the run with the reason."""

import json

import pytest

from tests.recipes.lab import assert_identical, edited, lines, saved

SETTINGS = ["scheduler=constant", "checkpoint.every=100", "eval.every=0"]
TOP, END = "        batch = Batch", "\n\nif __name__"


@pytest.fixture(scope="module")
def two_steps(lab, tmp_path_factory):
    lab.run("sft", run := tmp_path_factory.mktemp("two_steps") / "run", *SETTINGS, "train.max_steps=2")
    return run


@pytest.mark.parametrize(
    ("anchor", "leaving"),
    [
        (END, "if step.number == 2: break"),
        (TOP, "if step.number == 3: break"),
        (END, "if step.number == 2: raise SystemExit"),
    ],
)
def test_leaving_the_loop_ends_the_run_as_its_last_step_would(anchor, leaving, lab, two_steps, tmp_path):
    script, run = edited("sft", anchor, f"        {leaving}\n{anchor}", tmp_path), tmp_path / "run"
    lab.run("sft", run, *SETTINGS, "train.max_steps=9", script=script)
    assert_identical(run, two_steps)
    assert saved(run) == ["step_000002"] and "eval/loss" in lines(run)[-1]
    assert json.loads((run / "run.json").read_text())["status"] == "finished"


def test_a_second_loop_continues_where_the_first_stopped(lab, two_steps, tmp_path):
    loop = "    for step in run.steps():"
    twice = (
        "    from itertools import chain, islice\n    for step in chain(islice(run.steps(), 1), run.steps()):"
    )
    script = edited("sft", loop, twice, tmp_path)
    lab.run("sft", tmp_path / "run", *SETTINGS, "train.max_steps=2", script=script)
    assert_identical(tmp_path / "run", two_steps)


MORE_ROLLOUTS = """\
        rollouts = [run.generator.generate(step.examples, step.key) for _ in range(2)] + [rollout]
        replies = [tuple(each.completion.ids) for own in rollouts for each in own.episodes]
        step.log({"train/distinct": len(set(replies)) / len(replies), "train/ids": sum(map(sum, replies))})
"""


def test_each_generate_call_gives_new_samples_and_a_resume_reproduces_them(lab, tmp_path):
    anchor = "        batch, mask = "
    script = edited("grpo", anchor, MORE_ROLLOUTS + anchor, tmp_path)
    settings = ["scheduler=constant", "eval.max_examples=0", "checkpoint.every=1"]
    for run, steps in (("whole", 2), ("resumed", 1), ("resumed", 2)):
        how = [f"train.max_steps={steps}", "checkpoint.resume=auto"]
        lab.run("grpo", tmp_path / run, *settings, *how, script=script)
    assert [line["train/distinct"] for line in lines(tmp_path / "whole")] == [1, 1]
    assert_identical(tmp_path / "resumed", tmp_path / "whole")


def test_a_per_microbatch_mean_loss_is_refused_even_with_one_row_per_rank(lab, tmp_path):
    mean = "lambda logprobs, weights: sft_loss(logprobs / len(logprobs), weights), skip"
    script = edited("sft", "sft_loss, skip", mean, tmp_path)
    errors = lab.run("sft", tmp_path / "run", "train.batch_size=1", script=script, ranks=2, fails=True).stderr
    assert errors.count("is not a sum over its rows") == 1 and "Traceback" not in errors
    assert [line["step"] for line in lines(tmp_path / "run")] == [0]
