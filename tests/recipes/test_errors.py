"""A user's mistake ends in a few lines, before any weights load."""

import shutil

import pytest

from tests.recipes.lab import lines, write_rows

MISTAKES = [
    ("sft", ["train.precision=fp16"], "train.precision must be auto or fp32 or bf16, not 'fp16'"),
    ("sft", ["+train.batchsize=4"], "train.batchsize"),
    ("sft", ["train.batch_size=many"], "'many' of type 'str' could not be converted to Integer"),
    ("grpo", ["sampler=bucketed", "sampler.seed=-1"], "sampler.seed must be at least 0"),
    ("grpo", ["loss=gspo2"], "dr_grpo"),
    ("grpo", ["rollout.max_new_tokens=5000", "data.max_length=9000"], "no room for a prompt in 4096 tokens"),
    ("dpo", ["data.columns.chosen=winner"], "rejected"),
    ("dpo", ["model.name_or_path=nobody/nothing"], "Cannot load the model nobody/nothing"),
    ("sft", ["eval_only=true", "reward=file", "reward.path=typo.py"], "typo.py"),
    ("sft", ["env.name=text", "env.path=game.py"], "An environment needs a recipe that generates"),
    ("kto", ["reward=file", "reward.path=mine.py"], "A reward of your own needs a recipe that generates"),
    ("reward_model", ["eval_only=true", "eval.max_new_tokens=9"], "eval.max_new_tokens needs a recipe"),
    ("ppo", ["checkpoint.resume=nowhere"], "there is no folder nowhere"),
]


@pytest.fixture(scope="module")
def weightless(lab, tmp_path_factory):
    folder = tmp_path_factory.mktemp("weightless") / "model"
    return shutil.copytree(lab.model, folder, ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.mark.parametrize(("recipe", "overrides", "words"), MISTAKES, ids=[row[1][-1] for row in MISTAKES])
def test_a_mistake_gives_a_short_error_and_leaves_no_folder(
    recipe, overrides, words, lab, weightless, tmp_path
):
    errors = lab.run(
        recipe, tmp_path / "run", f"model.name_or_path={weightless}", *overrides, fails=True
    ).stderr
    assert words in errors
    assert "Traceback" not in errors and len(errors.splitlines()) < 26  # Hydra lists a group's options
    assert not (tmp_path / "run").exists()


def test_a_dry_run_needs_no_weights_and_shows_markup_as_text(lab, weightless, tmp_path):
    markup = "[bold]<b>x</b>\x1b[2J"
    rows = write_rows(
        tmp_path / "rows.jsonl", [{"prompt": markup, "completion": "a" * n} for n in (1, 2, 3, 500)]
    )
    settings = [
        f"model.name_or_path={weightless}",
        f"data.path={rows}",
        "data.max_length=100",
        "data.max_dropped=0.25",
        "dry_run=true",
    ]
    shown = lab.run("sft", tmp_path / "sft", *settings).stdout
    assert r"[bold]<b>x</b>\x1b[2J" in shown and "\x1b" not in shown
    for words in (
        "[[a<|end|>]]",
        "drops 1 rows",
        "assumed for auto",
        "bucketed",
        "Best: sampler=shuffled padding=shared",
    ):
        assert words in shown

    shown = lab.run(
        "grpo", tmp_path / "grpo", *settings, "assume.completion_length=4", "padding=packed"
    ).stdout
    assert "3 completion(s) of 4 tokens per prompt" in shown
    assert lines(tmp_path / "grpo")[0]["padding/ratio"] == 0


@pytest.mark.parametrize("name", ["config.yaml", "samples.jsonl", "metrics.jsonl"])
def test_a_users_own_file_is_not_overwritten(name, lab, tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / name).write_text("mine")
    assert f"already holds {name}" in lab.run("sft", folder, fails=True).stderr
    assert [(path.name, path.read_text()) for path in folder.iterdir()] == [(name, "mine")]
