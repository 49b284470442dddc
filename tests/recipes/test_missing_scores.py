"""Training with samples that have no score, tasks that are dropped, and episodes that end early."""

import re
from statistics import fmean

import pytest
import torch

from tests.recipes.lab import ROOT, ROWS, lines, weights, write_rows

# A judge that scores no row marked `ungraded`, and only the first three samples of the others.
JUDGE = """
def reward_batch(prompts, completions, completion_ids, ungraded):
    return [
        None if skip or prompts[:n].count(prompt) == 3 else 8 + sum(ids) % 7
        for n, (prompt, ids, skip) in enumerate(zip(prompts, completion_ids, ungraded))
    ]
"""
# Each wrong move costs 1. A task whose row says so starts with more text than fits.
GAME = """
class Environment:
    def reset(self, overlong):
        return " x" * 200 * overlong

    def step(self, reply):
        return "Wrong. " + reply * 5, -1.0 * ("7" not in reply), "7" in reply
"""
PLAYING = [
    *("env=text", "env.path=game.py", "env.max_turns=3", "reward=none", "reward.path=null"),
    *("rollout.stop=[a,e,i,o,u,t,n,s,r,h,l,d,c,m]", "rollout.max_new_tokens=10", "data.max_length=95"),
    *("train.batch_size=4", "train.max_steps=1", "rollout.group_size=4", "eval.temperature=1"),
]


def data(path, rows):
    write_rows(path, rows)
    return f"data.path={path}", f"data.eval_path={path}", "sampler=sequential", "eval.max_examples=null"


def judged(folder, *ungraded):
    (folder / "judge.py").write_text(JUDGE)
    rows = [{"prompt": row["prompt"], "ungraded": skip} for row, skip in zip(ROWS, ungraded)]
    return *data(folder / f"{len(rows)}.jsonl", rows), "reward.path=judge.py", f"train.batch_size={len(rows)}"


def tasks(folder, *overlong):
    (folder / "game.py").write_text(GAME)
    rows = [{"prompt": f"Task {n}.", "overlong": each} for n, each in enumerate(overlong)]
    return *data(folder / "tasks.jsonl", rows), *PLAYING


@pytest.mark.parametrize(
    ("recipe", "loss", "ranks"),
    [
        ("grpo", "grpo", None),
        ("grpo", "dr_grpo", None),
        ("grpo", "cispo", None),
        ("grpo", "gspo", 2),
        ("ppo", "ppo", 2),
    ],
)
def test_samples_without_a_reward_have_no_effect_on_training(recipe, loss, ranks, lab, tmp_path):
    common = f"loss={loss}", "train.max_steps=2", "eval.temperature=1"
    full, cut = tmp_path / "full", tmp_path / "cut"
    samples = "rollout.group_size=4", "eval.samples=4"
    result = lab.run(recipe, full, *common, *judged(tmp_path, False, False, True), *samples, ranks=ranks)
    lab.run(recipe, cut, *common, *judged(tmp_path, False, False), "eval.samples=3")

    torch.testing.assert_close(weights(full / "model"), weights(cut / "model"), atol=2e-5, rtol=0)
    for line, wanted in zip(lines(full), lines(cut), strict=True):
        keys = [key for key in wanted if key.startswith(("reward/", "train/", "critic/", "eval/reward"))]
        assert [line[key] for key in keys] == pytest.approx([wanted[key] for key in keys], rel=1e-3, abs=2e-5)
    assert line["train/grad_norm"] > 0.01 and line["eval/pass@4"] == 1
    assert line["rollout/unscored"] == line["eval/unscored"] == 0.5
    assert "samples with no reward 50%" in result.stdout
    assert [sample["reward"] for sample in lines(full, "samples.jsonl")].count(None) == 12


def test_a_run_whose_reward_is_always_missing_logs_none_and_stops(lab, tmp_path):
    settings = "checkpoint.best=eval/reward", "train.max_steps_without_signal=2", "loss=dapo"
    result = lab.run("grpo", run := tmp_path / "run", *judged(tmp_path, True, True), *settings, fails=True)
    assert "100% of the samples had no score" in result.stderr
    assert not [key for line in lines(run) for key in line if "reward" in key or key.startswith("train/")]


def test_a_run_whose_judge_stops_grading_saves_and_stops(lab, tmp_path):
    (tmp_path / "judge.py").write_text(
        "def reward(prompt, completion, completion_ids, trainer_state):\n"
        "    return sum(completion_ids) % 7 if trainer_state.global_step in (0, 2) else None\n"
    )
    settings = "reward.path=judge.py", "train.max_steps=9", "train.max_steps_without_signal=2"
    result = lab.run("grpo", run := tmp_path / "run", *settings, fails=True)
    assert "No sample has had a score for 2 steps" in result.stderr
    assert lines(run)[-1]["step"] == 5 and (run / "checkpoints/step_000005").is_dir()


def test_the_best_step_is_chosen_among_those_with_the_fewest_unscored_samples(lab, tmp_path):
    (tmp_path / "judge.py").write_text(
        "def reward(prompt, completion, trainer_state):\n"
        "    return 1 if trainer_state.global_step < 2 else 9 if prompt.endswith('0') else None\n"
    )
    settings = "reward.path=judge.py", "checkpoint.best=eval/reward", "eval.every=1", "train.max_steps=2"
    shown = lab.run("grpo", run := tmp_path / "run", *settings).stdout
    assert lines(run)[-1]["eval/reward"] == 9
    assert "Step 1 has the best eval/reward of the steps with the fewest unscored" in shown


def test_nan_advantages_from_a_missing_score_give_an_error_with_the_remedy(lab, tmp_path):
    recipe, own = (ROOT / "recipes/grpo.py").read_text(), "(rewards - rewards.mean(-1, True)).flatten()"
    (script := tmp_path / "own.py").write_text(re.sub(r"group_advantages\(.*\)", own, recipe))
    settings = *judged(tmp_path, False), "rollout.group_size=4"
    result = lab.run("grpo", tmp_path / "run", *settings, script=script, fails=True)
    assert "`advantages` holds NaN" in result.stderr and "nanmean" in result.stderr


def test_truncated_episodes_get_the_lowest_reward_and_overlong_prompts_are_dropped(lab, tmp_path):
    run, settings = tmp_path / "run", tasks(tmp_path, False, True, False, False)
    result = lab.run("grpo", run, *settings, "data.max_dropped=0.25", "eval.samples=4")
    metrics = lines(run)[-1]
    for name, section, mean in (
        ("samples", "rollout", "reward/mean"),
        ("eval_samples", "eval", "eval/reward"),
    ):
        samples = [sample for sample in lines(run, f"{name}.jsonl") if sample["step"] == 1]
        assert {(s["end"], s["reward"]) for s in samples if s["index"] == 1} == {("dropped", None)}
        played = [sample for sample in samples if sample["index"] != 1]
        early = {(s["end"], s["reward"]) for s in played if s["end"] not in ("done", "out_of_turns")}
        assert early == {("cut_off", -3), ("out_of_room", -3)}, "as much as three wrong moves"
        assert metrics[mean] == pytest.approx(fmean(sample["reward"] for sample in played))
        assert metrics[f"{section}/turns"] == pytest.approx(fmean(sample["turns"] for sample in played))
        assert metrics[f"{section}/dropped"] == 0.25
    assert "prompts too long 25%" in result.stdout


def test_too_many_overlong_prompts_stop_the_run_before_it_trains(lab, tmp_path):
    result = lab.run("grpo", run := tmp_path / "run", *tasks(tmp_path, False, True, False, False), fails=True)
    assert "Dropped 1 of the 4 examples" in result.stderr and "data.max_dropped=0.25." in result.stderr
    assert not (run / "checkpoints").exists()


@pytest.mark.parametrize("env", ["tools", "text"])
def test_an_episode_that_get_reward_does_not_grade_has_no_score(env, lab, tmp_path):
    settings = *tasks(tmp_path, False, True), f"env={env}", "eval_only=true"
    step = "    def step(self, reply):\n        return '', 0, True\n" if env == "text" else ""
    (tmp_path / "game.py").write_text(
        "class Environment:\n    def reset(self, overlong):\n        self.marked = overlong\n"
        f"    def get_reward(self):\n        return None if self.marked else -2\n{step}"
    )
    lab.run("grpo", tmp_path / "run", *settings)
    [metrics] = lines(tmp_path / "run")
    assert (metrics["eval/reward"], metrics["eval/unscored"]) == (-2, 0.5)


def test_distillation_leaves_out_overlong_prompts_and_only_logs_its_reward(lab, tmp_path):
    common = "loss.reduction=sequence_mean", "data.max_dropped=0.5"
    lab.run("distill", tmp_path / "full", *tasks(tmp_path, False, False, True), *common)
    lab.run("distill", tmp_path / "cut", *tasks(tmp_path, False, False), *common)
    full, cut = (lines(tmp_path / name)[-1] for name in ("full", "cut"))
    assert full["train/loss"] == pytest.approx(cut["train/loss"], rel=1e-3) and full["rollout/dropped"] > 0
    rows = *judged(tmp_path, True, True), "reward=file"
    lab.run("distill", tmp_path / "ungraded", *rows)
    last = lines(tmp_path / "ungraded")[-1]
    assert last["rollout/unscored"] == 1 and last["train/grad_norm"] > 0.01


@pytest.mark.parametrize("forfeit", [True, False])
def test_a_model_learns_to_hit_the_length_limit_only_if_that_is_not_penalised(forfeit, lab, tmp_path):
    learning = "train.max_steps=15", "optimizer.lr=2e-2", "loss.beta=0", "rollout.group_size=8"
    settings = *tasks(tmp_path, *[False] * 4), *learning, "data.max_length=400", "eval.samples=8"
    lab.run("grpo", tmp_path / "run", *settings, f"rollout.forfeit={forfeit}")
    first, *_, last = lines(tmp_path / "run")
    assert (last["eval/cut_off"] > first["eval/cut_off"]) != forfeit
