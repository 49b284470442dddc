"""`Recipe.run`, `Recipe.configure` and `load_recipe`: using a recipe inside a Python process."""

import json
import signal
import sys
from unittest import mock

import hydra
import pytest

from padless.errors import UserError
from padless.launch.arguments import CommandLine
from padless.launch.compose import compose_for_vllm
from padless.parallel.ranks import Stopped
from padless.paths import recipe_file
from padless.run import build_run, load_recipe
from tests.recipes.lab import assert_identical, edited, saved

RECIPE = """
from __future__ import annotations
from dataclasses import dataclass
from pathlib import Path
from padless.config import RunConfig
from padless.run import recipe
from my_constants import DEFAULT

@dataclass
class Config(RunConfig):
    output: Path = Path(DEFAULT)

@recipe(Config, config="sft", reads="replies")
def {name}(cfg, run):
    pass
"""


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_constants.py").write_text("DEFAULT = 'out'")
    yield
    sys.modules.pop("my_constants", None)


def test_an_in_process_run_matches_the_cli_and_leaves_argv_and_signals_alone(lab, tmp_path):
    lab.run("grpo", tmp_path / "command", process=True)
    with mock.patch("sys.argv", None), mock.patch("signal.signal", side_effect=AssertionError):
        folder = load_recipe("grpo").run(lab.settings("grpo"))
    assert folder.parent == tmp_path / "outputs/grpo"
    assert_identical(folder, tmp_path / "command")
    ours, theirs = (json.loads((run / "run.json").read_text()) for run in (folder, tmp_path / "command"))
    assert [ours[key] for key in ("recipe", "overrides", "config")] == [
        theirs[key] for key in ("recipe", "overrides", "config")
    ]


def test_build_run_takes_what_configure_returns(lab, tmp_path):
    recipe = load_recipe("sft")
    setup = recipe.configure([*lab.settings("sft"), "hydra.run.dir=built"])
    with build_run(*setup) as run:
        recipe.train(setup.cfg, run)
    lab.run("sft", tmp_path / "run")
    assert_identical(tmp_path / "built", tmp_path / "run")


def test_a_stopped_run_saves_and_raises_instead_of_exiting(lab, tmp_path):
    anchor = "\n\nif __name__"
    script = edited("sft", anchor, f"        run.ranks.signal = {signal.SIGTERM}\n{anchor}", tmp_path)
    with pytest.raises(Stopped):
        load_recipe(script).run([*lab.settings("sft"), "hydra.run.dir=run"])
    assert saved(tmp_path / "run") == ["step_000001"]


def test_configure_returns_the_typed_config_and_writes_nothing(tmp_path):
    recipe = load_recipe("grpo")
    cfg, spec, invocation, ranks = recipe.configure(["loss=gspo", "seed=3"])
    assert isinstance(cfg, recipe.schema) and cfg.seed == 3
    assert (spec.kind, invocation.overrides, ranks.size) == ("prompts", ["loss=gspo", "seed=3"], 1)
    assert invocation.resume_command().startswith(
        f"python {recipe.script} loss=gspo seed=3 checkpoint.resume="
    )
    assert not (tmp_path / "outputs").exists()


def test_a_config_dir_may_hold_the_primary_config_and_applies_to_one_call(tmp_path):
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/mine.yaml").write_text("defaults: [sft, _self_]\nseed: 5")
    (tmp_path / "conf/experiment/short.yaml").write_text("# @package _global_\ntrain: {max_steps: 7}")
    recipe = load_recipe("sft")
    setup = recipe.configure(["--config-dir", "conf", "--config-name=mine", "experiment=short"])
    assert (setup.cfg.seed, setup.cfg.train.max_steps) == (5, 7)
    assert "--config-dir conf --config-name mine experiment=short" in setup.invocation.resume_command()
    with pytest.raises(UserError, match="short"):
        recipe.configure(["experiment=short"])


def test_the_callers_own_hydra_is_left_as_it_was(tmp_path):
    (tmp_path / "app.yaml").write_text("answer: 42")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert load_recipe("sft").configure(["seed=2"]).cfg.seed == 2
        assert hydra.compose("app").answer == 42


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-m", "seed=1,2"], "in a loop"),
        (["seed=1,2"], "Ambiguous value"),
        (["hydra.mode=MULTIRUN"], "in a loop"),
        (["--cfg=job"], "takes no --cfg"),
        (["--config-dir=absent"], "no folder"),
        (["seed=("], r"seed=\("),
    ],
)
def test_sweep_or_invalid_arguments_to_an_in_process_run_raise_a_user_error(arguments, message):
    with pytest.raises(UserError, match=message):
        load_recipe("sft").run(arguments)


def test_a_recipes_file_may_have_string_annotations_and_import_its_neighbours(tmp_path):
    (script := tmp_path / "mine.py").write_text(RECIPE.format(name="train"))
    path_before = sys.path[:]
    assert load_recipe(script).configure().cfg.output.name == "out"
    assert sys.path == path_before


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "no function that is marked with @recipe"),
        (RECIPE.format(name="main") + "main()", "under `if __name__"),
        (RECIPE.format(name="a") + "b = recipe(Config, 'sft', 'pairs')(a.train)", "several recipes: a, b"),
    ],
    ids=["none", "unguarded", "several"],
)
def test_a_file_without_one_importable_recipe_is_refused(source, message, tmp_path):
    (script := tmp_path / "mine.py").write_text(source)
    with pytest.raises(UserError, match=message):
        load_recipe(script)


@pytest.mark.parametrize("sweep", ["-m", "hydra.mode=MULTIRUN"])
def test_compose_for_vllm_lists_a_sweeps_jobs_in_hydras_order(sweep, model_folder, tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "defaults: [grpo, _self_]\nhydra: {sweeper: {params: {train.epochs: '3,4'}}}"
    )
    arguments = ["-cd", ".", "-cn", "mine", sweep, f"model.name_or_path={model_folder}", "seed=range(2)"]
    composed = compose_for_vllm(recipe_file("grpo"), [*arguments, "loss=glob(g*)"])
    jobs = [(cfg.train.epochs, cfg.seed, cfg.loss.beta > 0) for cfg in composed.jobs]
    assert jobs == [
        (epochs, seed, is_grpo) for epochs in (3, 4) for seed in (0, 1) for is_grpo in (True, False)
    ]
    assert {cfg.engine.name for cfg in composed.jobs} == {"vllm"} and "engine=vllm" in composed.arguments


def test_a_reward_models_evaluation_does_not_generate():
    assert not compose_for_vllm(recipe_file("reward_model"), ["eval_only=true"]).generates
    assert compose_for_vllm(recipe_file("sft"), ["eval_only=true"]).generates


def test_a_config_flags_value_is_not_taken_for_an_override():
    line = CommandLine.parse("a.py", ["-cd", "conf", "--config-n=mine", "-m", "seed=1,2", "~lora"])
    assert line.config_flags == {"--config-dir": "conf", "--config-name": "mine"}
    assert line.overrides == ["seed=1,2", "~lora"] and line.is_sweep and not line.only_prints
