"""`padless.train` as a notebook calls it."""

import asyncio
import os
import random
import runpy
import signal
import sys
import threading
import typing

import datasets
import psutil
import pytest

import padless
from padless.api.training import build_arguments
from tests.recipes.forked import Forked
from tests.recipes.in_process import run_in_process
from tests.recipes.lab import ROOT, ROWS, assert_same_run, finish, lines


def test_an_interrupted_call_saves_and_the_same_call_resumes(lab, tmp_path, monkeypatch, capsys):
    caller = os.getpid()

    def trl_style_reward(completions, completion_ids, trainer_state, **_):
        if trainer_state.global_step == 1 and os.path.exists("interrupt"):  # noqa: PTH110
            os.remove("interrupt")  # noqa: PTH107
            os.kill(caller, signal.SIGINT)
            threading.Event().wait(50)
        return [sum(ids) % 7 / 6 for ids in completion_ids]

    def state():
        return signal.getsignal(signal.SIGINT), os.environ.copy(), sys.argv[:], psutil.Process().num_fds()

    async def cell():
        before = state()
        with pytest.raises(KeyboardInterrupt, match="To resume"):
            padless.train("grpo", overrides, **given)
        assert state() == before

    overrides = [each for each in lab.settings("grpo") if not each.startswith(("data", "reward"))]
    overrides += ["checkpoint.resume=auto"]
    given = {
        "dataset": datasets.Dataset.from_list(ROWS),
        "eval_dataset": ROWS[:3],
        "rewards": {
            "ids": trl_style_reward,
            "verl": lambda solution_str, **_: 0.25,
            "own": lambda completion: 1,
        },
        "reward_weights": {"verl": 2},
    }
    monkeypatch.chdir(tmp_path)
    (tmp_path / "interrupt").touch()
    previous, loop = signal.signal(signal.SIGINT, signal.default_int_handler), asyncio.new_event_loop()
    try:
        loop.run_until_complete(cell())
    finally:
        signal.signal(signal.SIGINT, previous)
        loop.close()
    (folder,) = tmp_path.glob("outputs/grpo/*")
    shown = capsys.readouterr().out
    assert (
        "Stopped after step 1" in shown and "Repeat the call" in shown and (folder / "checkpoints").is_dir()
    )

    # The same arguments, in this process, which spares a second start of torch.
    command = [sys.executable, str(ROOT / "recipes/grpo.py"), *build_arguments(overrides, **given)]
    assert "after step 1" in run_in_process(command, tmp_path).stdout
    result = padless.Result.from_folder(folder)
    assert result.history == lines(folder) and [line["step"] for line in result.history] == [0, 1, 2, 3]
    assert (result.figure_name, result.figure) == ("eval/reward", result.history[-1]["eval/reward"])
    assert result.metrics["reward/mean"] == pytest.approx(result.metrics["reward/ids"] + 2 * 0.25 + 1)
    assert (result.model, result.adapter) == (folder / "model", None)


GAME = """
from __future__ import annotations
from random import randrange, seed as set_seed
from typing import Literal

SEEDS = []

class Environment:
    def reset(self, seed):
        SEEDS.append(seed)
        set_seed(seed)
        return f"Say {randrange(100)}."

    def step(self, reply):
        return "Again.", len(reply) % 3, False

def score(completion, completion_ids):
    return bool(SEEDS) + sum(completion_ids) % 7 / 6

def turn(side: Literal["left", "right"]) -> str:
    '''Turn.

    Args:
        side: Where to.
    '''
"""


def test_an_environment_from_a_notebook_trains_as_its_file_does(lab, tmp_path):
    def run_cell(source):
        exec(source, notebook := {"__name__": "__main__"})
        return notebook

    def train(name, *overrides, **given):
        arguments = build_arguments([*settings, *overrides, f"hydra.run.dir={name}"], **given)
        run_in_process([sys.executable, ROOT / "recipes/grpo.py", *arguments], tmp_path)

    settings = [each for each in lab.settings("grpo") if not each.startswith(("data", "reward", "train.max"))]
    settings += ["env.max_turns=2", "checkpoint.every=1", "checkpoint.resume=auto", "rollout.forfeit=false"]
    settings += ["eval.every=1"]
    (file := tmp_path / "game.py").write_text(GAME)
    from_file = ["env=text", f"env.path={file}", "reward=file", f"reward.path={file}"]
    train("file", "train.max_steps=2", *from_file, "reward.functions=[score]")
    for steps in (1, 2):  # the second call resumes, as in a new kernel
        random.seed()
        cell = run_cell(GAME)
        train("cell", f"train.max_steps={steps}", environment=cell["Environment"], rewards=cell["score"])
    assert_same_run(tmp_path / "cell", tmp_path / "file")
    assert lines(tmp_path / "cell")[-1]["reward/score"] > 1  # it shares `SEEDS` with the environment

    def stage_tool(source):
        return dict(each.split("=", 1) for each in build_arguments({}, tools=[run_cell(source)["turn"]]))

    staged = stage_tool(GAME)
    assert staged["env"] == "tools" and staged != stage_tool(GAME.replace("Where to", "Which way"))
    (tool,) = runpy.run_path(staged["env.path"].strip('"'))["tools"]
    assert typing.get_type_hints(tool)["side"] == typing.Literal["left", "right"]

    staged = dict(each.split("=", 1) for each in build_arguments({}, agent=lambda base_url, api_key: 7))
    assert staged["env"] == "agent" and runpy.run_path(staged["env.path"].strip('"'))["run"]("", "") == 7


@pytest.mark.parametrize(
    ("ending", "kind", "message"),
    [
        ("report_to_caller('mistake', 'No such row.'); sys.exit(1)", padless.UserError, "^No such row.$"),
        ("report_to_caller('traceback', 'KeyError: 1'); sys.exit(1)", padless.RunFailed, "KeyError: 1"),
        (
            "sys.exit('No key.\\nSet the environment variable HYDRA_FULL_ERROR')",
            padless.UserError,
            "^No key.$",
        ),
        ("import absent", padless.RunFailed, "No module named 'absent'"),
        ("os.kill(os.getpid(), 9)", padless.RunFailed, "out of memory"),
        ("", padless.UserError, "calls no function"),
    ],
)
def test_each_way_that_the_child_fails_raises_its_exception(ending, kind, message, tmp_path):
    (script := tmp_path / "mine.py").write_text(
        f"import os, sys\nfrom padless.launch.error_reporting import report_to_caller\n{ending}"
    )
    with pytest.raises(kind, match=message):
        padless.train(script)


def test_a_recipe_reports_a_user_error_to_its_caller(lab, tmp_path):
    command = lab.command("sft", tmp_path / "run", "seed=-1")
    result = finish(Forked(command, tmp_path, PADLESS_CALLER=str(tmp_path)), fails=True)
    assert (tmp_path / "mistake").read_text().startswith("seed must be") and not result.stderr
