"""The worker process in which a reward file runs."""

import os
import random
import signal
import time

import numpy as np
import pytest
import torch
from accelerate.utils import set_seed

from padless.errors import UserError
from tests.recipes.lab import finish, wait_for
from tests.rewards.helpers import completion

SLOW = [
    "def reward(p, c):\n    try: time.sleep(30)\n    except: return 0",
    "def reward(p, c): sum(range(10**12))",  # holds the GIL, and never looks for signals
    "import asyncio\nasync def reward(p, c): await asyncio.sleep(30)",
    "async def reward(p, c): time.sleep(30)",
]


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


@pytest.mark.parametrize("source", SLOW)
def test_a_slow_function_times_out(load, source):
    rewards, start = load(source, timeout=0.05), time.monotonic()
    with pytest.raises(UserError, match=r"reward\.timeout=0\.05 s on example 7"):
        rewards([completion("")] * 2)
    assert time.monotonic() - start < 10


@pytest.mark.parametrize("source", SLOW)
def test_a_stop_request_interrupts_a_slow_reward_call(load, source):
    rewards, start = load(source), time.monotonic()
    assert len(rewards([completion("")] * 3, stop=lambda: time.monotonic() > start + 0.05)) == 3
    assert time.monotonic() - start < 10


def test_the_reward_subprocess_keeps_globals_forwards_prints_and_does_not_import_torch(load, capsys):
    rewards = load(
        "import atexit\natexit.register(print, 'bye')\nseen = []\n"
        "def reward(p, c): seen.append(c); print(c); return len(seen) + 10 * ('torch' in sys.modules)"
    )
    assert [rewards([completion(text)])[0].total for text in "aé"] == [1, 2]
    rewards.close()
    assert capsys.readouterr().out == "a\né\nbye\n"


def test_a_reward_uses_the_trainers_rng_state_and_may_return_numpy_or_torch_scalars(load):
    rewards = load(
        "def reward_batch(completions):\n"
        "    import random, numpy, torch\n"
        "    return [random.random(), numpy.float32(numpy.random.rand()), torch.rand(()), numpy.True_]"
    )
    for seed in (1, 2):
        set_seed(seed)
        drawn = [[score.parts["file"] for score in rewards([completion("")] * 4)] for _ in range(2)]
        assert drawn == [
            [random.random(), np.float32(np.random.rand()), torch.rand(()).item(), 1] for _ in range(2)
        ]
        assert {type(value) for value in drawn[0]} == {float}


@pytest.mark.parametrize(
    ("method", "file"), [("fork", "mine.py"), ("spawn", "mine.py"), ("spawn", "math.py")]
)
def test_a_reward_may_use_multiprocessing(load, method, file):
    rewards = load(
        "import multiprocessing\n"
        "def size(text): return len(text)\n"
        "def reward_batch(completions):\n"
        f"    context = multiprocessing.get_context({method!r})\n"
        "    child = context.Process(target=time.sleep, args=[60])\n"
        "    child.start(); child.terminate(); child.join()\n"
        "    with context.Pool(1) as pool: return pool.map(size, completions)",
        file,
    )
    assert [score.total for score in rewards([completion("a"), completion("abc")])] == [1, 3]


def test_closing_the_rewards_ends_their_child_processes(load):
    rewards = load(
        "import subprocess\n"
        "def reward(completion):\n"
        "    detached = completion == 'detached' and sys.platform == 'linux'\n"
        "    return subprocess.Popen(['sleep', '60'], start_new_session=detached).pid"
    )
    pids = [int(score.total) for score in rewards([completion("plain"), completion("detached")])]
    assert all(map(is_running, pids))
    rewards.close()
    assert not any(map(is_running, pids))


STUCK = """
import os, pathlib, subprocess

def reward(completion_ids, trainer_state):
    if trainer_state.global_step == 1:
        pathlib.Path("part").write_text(f"{os.getpid()} {subprocess.Popen(['sleep', '60']).pid}")
        os.rename("part", "pids")
        sum(range(10**12))
    return sum(completion_ids) % 7
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_run_can_be_ended_while_its_reward_is_stuck(lab, tmp_path, number):
    (tmp_path / "stuck.py").write_text(STUCK)
    process = lab.start("grpo", tmp_path / "run", f"reward.path={tmp_path / 'stuck.py'}")
    wait_for((tmp_path / "pids").exists, process)
    process.send_signal(number)
    result = finish(process, fails=True)
    if number == signal.SIGTERM:
        assert "after step 1" in result.stdout
        assert list((tmp_path / "run/checkpoints").glob("*1"))
    deadline = time.monotonic() + 10
    while any(is_running(int(pid)) for pid in (tmp_path / "pids").read_text().split()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
