"""How a run creates and closes an environment's instances, and stops when its tools keep failing."""

import os
import signal
import time

import pytest

from tests.recipes.lab import ROOT, finish, lines, saved, wait_for
from tests.recipes.test_docs import copy_with_chatml_tokens

GAME = """
import os, pathlib, time

def note(name, text):
    with open(name, "a") as file:
        file.write(f"{text}\\n")

class Environment:
    def reset(self, seed, **row):
        note("made", repr(seed))
        note("pids", os.getpid())
        self.page = b"x" * 2**25

    def step(self, reply):
        if pathlib.Path("slow").exists():
            pathlib.Path("waiting").touch()
            time.sleep(600)
        return "", len(reply) % 3, True

    def close(self):
        print("closing")
        note("closed", 1)

def reward(environment, trainer_state):
    assert not (trainer_state.global_step and pathlib.Path("broken").exists()), "the reward is broken"
    return trainer_state.global_step
"""
SETTINGS = ["env=text", "env.path=game.py", "reward.path=game.py", "env.concurrency=4", "eval.max_examples=0"]
SETTINGS += ["rollout.max_new_tokens=12", "rollout.stop=[a,e,i,o,u,t,n,s,r,h,l,d,c,m]"]


def noted(folder, name):
    return (folder / name).read_text().splitlines() if (folder / name).exists() else []


@pytest.fixture
def run(tmp_path):
    (tmp_path / "game.py").write_text(GAME)
    return tmp_path / "run"


def test_environments_get_per_row_seeds_and_are_closed_when_the_reward_fails(lab, run, tmp_path):
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks/train.csv").write_text("prompt,seed\na,7\nb,\nc,\n")
    (tmp_path / "broken").touch()
    result = lab.run("grpo", run, *SETTINGS, "data.path=tasks", "data.eval_path=null", fails=True)
    assert "the reward is broken" in result.stderr and "Traceback" not in result.stderr
    assert saved(run) == ["step_000001"] and '"failed_in": "reward"' in (run / "run.json").read_text()
    seeds = noted(tmp_path, "made")
    assert len(noted(tmp_path, "closed")) == len(seeds) > 9
    assert len(set(seeds[:9])) == 3 and "7" in seeds and all(map(str.isdecimal, seeds))
    metrics = lines(run)[-1]
    assert 4 / 32 < metrics["perf/worker_memory_gib"] < 8 / 32


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_environments_are_closed_when_the_run_is_ended(number, lab, run, tmp_path):
    (tmp_path / "slow").touch()
    process = lab.start("grpo", run, *SETTINGS)
    wait_for(lambda: (tmp_path / "waiting").exists() and len(noted(tmp_path, "pids")) == 4, process)
    if number == signal.SIGTERM:  # Slurm sends it to the worker too
        os.kill(int(noted(tmp_path, "pids")[0]), number)
    process.send_signal(number)
    finish(process, fails=True)
    deadline = time.monotonic() + 30
    while len(noted(tmp_path, "closed")) < 4:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert len(noted(tmp_path, "closed")) == len(noted(tmp_path, "made")) == 4


TOOLS = '''
def search(query: str):
    """Search.

    Args:
        query: What for.
    """
    raise ConnectionError("no session is free")

tools = [search]
'''
# A random model makes no call, so each of its replies is read as one.
CALLING = """
from padless.batch import Reply, ToolCall
from padless.chat.transcript import Transcript

def add_reply(self, *arguments, add=Transcript.add_reply):
    return Reply(add(self, *arguments).text, (ToolCall("call00001", "search", {"query": "a"}),))

Transcript.add_reply = add_reply
"""


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_run_whose_tools_always_raise_shows_the_error_and_stops(ranks, lab, run, tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)
    (script := tmp_path / "calling.py").write_text(CALLING + (ROOT / "recipes/grpo.py").read_text())
    settings = [*SETTINGS[-3:], "env=tools", "env.path=tools.py", "env.max_turns=1", "train.max_steps=6"]
    settings += [
        f"model.name_or_path={copy_with_chatml_tokens(lab.model, tmp_path / 'chatml')}",
        "data.chat_template=chatml_tools",
    ]
    result = lab.run("grpo", run, *settings, script=script, ranks=ranks, process=True, fails=True)
    assert "tool errors 100%" in result.stdout and saved(run) == ["step_000003"]
    assert "tool calls of the last 3 steps failed" in result.stderr
    assert "search() in tools.py failed: ConnectionError: no session is free" in result.stderr
