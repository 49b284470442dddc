"""`run.state`, `run.evaluation` and a recipe's own examples are the same after any stop and resume."""

import math
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from padless.batch import Batch
from padless.checkpoints.load import read_tensors
from padless.checkpoints.run_state import StateSnapshot
from padless.errors import UserError
from padless.losses import Mean, sft_loss, token_weights
from padless.parallel.ranks import Stopped
from padless.run import build_run
from tests.recipes.in_process import load_bundled
from tests.recipes.lab import assert_identical, edited, lines, saved, write_rows

CPU = torch.device("cpu")
SETTINGS = ["scheduler=constant", "train.max_steps=4", "checkpoint.every=2", "eval.every=2"]


@contextmanager
def open_run(lab, folder, *overrides, recipe="sft"):
    arguments = lab.command(recipe, folder, *SETTINGS, "checkpoint.resume=auto", *overrides)[2:]
    with build_run(*load_bundled(recipe).configure(arguments)) as run:
        yield run


def train_on(run, step):
    batch = Batch.of_examples(step.examples)
    for rows in step.updates(batch):
        weights = token_weights(batch.loss_mask[rows])
        step.log_update(run.policy.update(batch.select(rows), sft_loss, weights=weights))


def test_every_accepted_value_comes_back_exactly():
    shared, matrix = [1], torch.arange(6.0).view(2, 3)
    plain = {"z": [None, True, 1, 1.0, -0.0, 2**70, 0.1, math.inf, math.nan, "é\ud800"], "a": {"": [[], {}]}}
    tensors = [matrix.T, matrix[1], torch.tensor(True), torch.ones(0, 2), torch.tensor([0.1]).bfloat16()]
    state = plain | {"in": {"list": tensors}, "learned": torch.ones(1, requires_grad=True)}
    snapshot = StateSnapshot.capture(state | {"one": shared, "same": [shared]})
    expected = [tensor.clone() for tensor in tensors]
    shared.append(2)
    matrix.add_(1)

    restored = snapshot.restore(CPU)
    assert repr({key: restored[key] for key in list(restored)[:2]}) == repr(plain)
    torch.testing.assert_close(restored["in"]["list"], expected, rtol=0, atol=0)
    assert restored["learned"].requires_grad and restored["same"][0] is restored["one"] == [1]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({1: 0}, "has a key of type int"),
        ((1, 2), "type tuple.*list"),
        ({1}, "type set"),
        (np.float64(1), r"type float64.*item\(\)"),
        (np.zeros(2), "from_numpy"),
        (Counter(), "type Counter"),
        (object(), "type object"),
        (torch.ones(1, requires_grad=True) * 2, "detach"),
        (torch.eye(2).to_sparse(), "not a dense tensor"),
    ],
)
def test_a_value_that_would_not_come_back_is_refused_by_its_location(value, message):
    with pytest.raises(UserError, match=rf"^run.state\['a'\]\[1\] .*{message}"):
        StateSnapshot.capture({"a": [0, value]})


def stateful_recipe(run, event=lambda step, moment: None):
    """Change the state before and after the update and in the evaluation, and train on what it chooses."""
    counts = run.state.setdefault("counts", torch.zeros(len(run.dataset)))
    seen = run.state.setdefault("seen", {"evaluations": []})

    def evaluate(examples):
        run.state["evaluated"] = run.state.get("evaluated", torch.zeros(1)) + 1
        event(None, "evaluation")
        return {"count": Mean(float(counts.sum()), 1)}

    for step in run.steps(evaluate):
        chosen = torch.multinomial(1 / (1 + counts), 3)
        counts[chosen] += 1
        step.examples = [run.dataset[position] for position in chosen]
        event(step.number, "before")
        train_on(run, step)
        event(step.number, "after")
        seen["evaluations"].append(run.evaluation)
    return StateSnapshot.capture(run.state)


@pytest.fixture(scope="module")
def uninterrupted(lab, tmp_path_factory):
    with open_run(lab, folder := tmp_path_factory.mktemp("state") / "run", "checkpoint.keep=null") as run:
        assert run.state == run.evaluation == {}
        state = stateful_recipe(run)
        assert run.evaluation == {"step": 4, "eval/count": 12}
        assert [(e["step"], e["eval/count"]) for e in run.state["seen"]["evaluations"]] == [(0, 0)] * 2 + [
            (2, 6)
        ] * 2
    return folder, state


def test_the_state_survives_a_stop_or_an_error_at_any_point_of_a_step(lab, uninterrupted, tmp_path):
    folder = tmp_path / "run"
    for when, error, checkpoints in [
        ((1, "after"), KeyError, []),
        ((2, "before"), Stopped, [1]),
        ((None, "evaluation"), KeyError, [1, 2]),
        (
            (3, "after"),
            KeyError,
            [1, 2],
        ),  # the update is made, but the step's last change to the state is not
        ((4, "before"), KeyError, [1, 2, 3]),
    ]:

        def fail(*now, when=when, error=error):
            if now == when:
                raise error

        with pytest.raises(error), open_run(lab, folder) as run:
            stateful_recipe(run, fail)
        assert saved(folder) == [f"step_{step:06d}" for step in checkpoints]
    with open_run(lab, folder) as run:
        assert run.state["counts"].sum() == 9 and run.evaluation["step"] == 2
        assert stateful_recipe(run) == uninterrupted[1]
    assert_identical(folder, uninterrupted[0])
    assert len(list(folder.glob("checkpoints/step_000004/run_state_*"))) == 1


def test_a_step_that_fails_before_the_recipes_first_use_of_the_state_is_not_saved(lab, tmp_path):
    end = "        assert step.number < 1\n        run.state['last'] = step.number\n\n\nif __name__"
    lab.run("sft", tmp_path / "run", script=edited("sft", "\n\nif __name__", end, tmp_path), fails=True)
    assert not saved(tmp_path / "run")


def test_a_branch_keeps_the_state_and_a_reset_or_damage_is_refused(lab, uninterrupted, tmp_path):
    checkpoint = uninterrupted[0] / "checkpoints/step_000002"
    branch = f"checkpoint.branch={checkpoint}"
    reset = pytest.raises(UserError, match=r"sets run.state\['seen'\] to its first value")
    with reset, open_run(lab, tmp_path / "reset", branch) as run:
        run.state["seen"] = {"evaluations": []}
        stateful_recipe(run)
    with open_run(lab, tmp_path / "branch", branch) as run:
        assert stateful_recipe(run) == uninterrupted[1]

    (file,) = tmp_path.glob("branch/checkpoints/step_000004/run_state_*")
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    with pytest.raises(UserError, match=f"{file.name} does not match"), open_run(lab, tmp_path / "branch"):
        pass


def test_a_longer_resume_does_not_see_the_evaluation_that_ended_the_shorter_run(lab, tmp_path):
    for steps, expected in ((1, [0, 1]), (2, [0, 2])):
        with open_run(lab, tmp_path / "run", f"train.max_steps={steps}") as run:
            assert [run.evaluation["step"] for _ in run.steps()] + [run.evaluation["step"]] == expected


def test_rewards_and_logs_follow_the_examples_that_a_recipe_chooses(lab, tmp_path):
    files = {
        name: write_rows(tmp_path / f"{name}.jsonl", [{"prompt": name * n} for n in (1, 2)]) for name in "ab"
    }
    mix = ["data=mix", "data.path=null", "data.eval_path=null", "train.max_steps=1", "train.batch_size=2"]
    mix += [f"+data.sources.{name}={{path:{file}}}" for name, file in files.items()]
    with open_run(lab, tmp_path / "run", *mix, recipe="grpo") as run:
        for step in run.steps():
            for positions in ([3, 3, 0], [2]):
                step.examples = [run.dataset[position] for position in positions]
                assert run.reward(step, run.rollout(step)).shape == (len(positions), 3)
            with pytest.raises(TypeError, match="takes examples"):
                step.examples = [0, 1]
    samples = lines(tmp_path / "run", "samples.jsonl")
    assert [sample["prompt"] for sample in samples[::3]] == ["bb", "bb", "a", "b"]
    assert [s["completion"] for s in samples[:3]] != [s["completion"] for s in samples[3:6]]
    assert lines(tmp_path / "run")[-1]["mix/b/share"] == 0.75


ON_TWO_RANKS = """\
    import pytest, torch
    from padless.errors import UserError

    reference = run.models.moving_reference()
    for step in run.steps():
        run.state["same"] = torch.tensor(step.number)
        if step.number == 3 and run.ranks.rank:
            run.state["odd"] = 1
        with pytest.raises(UserError, match="The ranks chose different examples"):
            step.examples = [run.dataset[run.ranks.rank]]
        if step.number > 1:
            batch = Batch.of_examples(step.examples)
            assert not reference.score(batch).equal(run.policy.score(batch))
            reference.follow()
            assert reference.score(batch).equal(run.policy.score(batch))
"""


def test_under_fsdp_a_reference_follows_and_ranks_that_disagree_stop_together(lab, tmp_path):
    script, folder = edited("sft", "    for step in run.steps():\n", ON_TWO_RANKS, tmp_path), tmp_path / "run"
    settings = [*SETTINGS, "train.precision=bf16", "checkpoint.every=1", "eval.max_examples=0"]
    result = lab.run("sft", folder, *settings, script=script, ranks=2, fails=True)
    assert result.stderr.count("run.state['odd'] differs between the ranks") == 1
    assert "Traceback" not in result.stderr and saved(folder) == ["step_000001", "step_000002"]
    policy = read_tensors(folder / "checkpoints/step_000001", "policy/weight/")
    reference = read_tensors(folder / "checkpoints/step_000002", "reference_1/weight/")
    assert reference and all(
        w.equal(policy[key.replace("reference_1", "policy")]) for key, w in reference.items()
    )
