"""The agent's function in the worker: its arguments, results, clock, and the processes that it starts."""

import itertools
import sys
import time
from concurrent.futures import Future

import psutil
import pytest

from padless.envs.environments import EnvironmentFailed, EpisodeFailed
from padless.errors import UserError
from padless.worker.client import Worker
from padless.worker.protocol import NO_ARGUMENTS
from tests.envs.helpers import PATIENCE, example

KEYS = (f"sk-padless-{number}" for number in itertools.count())


def start(environments, reply=None, **row):
    """Start an episode, whose agent waits for the model until the future `reply` is done."""
    future = environments.run_agent(example(**row), 5, "http://127.0.0.1:1/v1", key := next(KEYS), "policy")
    if reply:
        environments.pause_clock(key, reply)
    return future


def run(environments, **row):
    return start(environments, **row).result(PATIENCE)


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_run_takes_its_arguments_by_name_and_returns_a_score(load):
    agent = load(
        """
def run(base_url, api_key, /, prompt, give=None, **rest):
    if give == "error":
        raise ValueError(f"cannot start --key={api_key}")
    return {"score": True, "got": [base_url, api_key, prompt, rest]} if give == "dict" else give
""",
        "agent",
    )
    result = run(agent, give="dict", model="a column")
    rest = {"seed": 5, "model": "policy", "data_model": "a column"}
    assert (result.reward, result.extra) == (1.0, {"got": ["http://127.0.0.1:1/v1", "***", "Play.", rest]})
    assert [run(agent, give=reward).reward for reward in (0.5, None, {"score": None})] == [0.5, None, None]
    with pytest.raises(EpisodeFailed, match=r"ValueError: cannot start --key=\*\*\* \(line 4\)") as failure:
        run(agent, give="error")
    assert "sk-padless" not in str(failure.value.__cause__)
    for unusable in ("good", float("nan"), {"reward": 1}):  # a mistake in the code, which stops the run
        with pytest.raises(EnvironmentFailed, match="must return a finite number, a dict with") as failure:
            run(agent, give=unusable)
        assert not isinstance(failure.value, EpisodeFailed)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\nclass Environment: ...", "must define a function run"),
        ("\ndef run(base_url, seed): ...", "take `api_key`, or the agent cannot reach"),
        ("\ndef run(**row): yield 1", "not yield"),
        ("\ndef run(base_url, api_key, level): ...", "needs `level`, .* can take: base_url, api_key, model"),
    ],
)
def test_a_wrong_signature_is_refused_at_start_up(source, message, load):
    with pytest.raises(UserError, match=message):
        load(source, "agent").check(example())


@pytest.mark.parametrize(
    "source",
    [
        "\nall_in = threading.Barrier(1000)\ndef run(**_):\n    return all_in.wait()",
        "\nall_in = asyncio.Barrier(1000)\nasync def run(**_):\n    return await all_in.wait()",
    ],
)
def test_a_thousand_agents_run_at_once(source, load):
    agent = load(source, "agent", concurrency=1000)
    assert agent.reserve(1000).done() and not agent.reserve(1).done()
    futures = [start(agent) for _ in range(1000)]
    assert sorted(future.result(PATIENCE).reward for future in futures) == list(range(1000))


def test_only_an_agents_own_time_counts_towards_its_timeout(load):
    agent = load(
        """
go = asyncio.Event()

async def block():
    try:
        time.sleep(1000)
    finally:
        go.set()

async def run(base_url, api_key, role):
    if role == "blocks":
        await asyncio.create_task(block())
    await (go.wait() if role == "is held up" else asyncio.sleep(1 if role == "calls" else 1000))
    return 1
""",
        "agent",
        timeout=0.3,
    )
    calls = start(agent, Future(), role="calls")
    held_up, blocks, hangs = (start(agent, role=role) for role in ("is held up", "blocks", "hangs"))
    assert calls.result(PATIENCE).reward == held_up.result(PATIENCE).reward == 1
    for future in (blocks, hangs):
        with pytest.raises(EpisodeFailed, match=r"ran past env.timeout=0.3 s"):
            future.result(PATIENCE)


# Starts processes in every way, each of which appends its id to the file `log`.
STARTS_PROCESSES = """
import multiprocessing, shlex, subprocess
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

server = subprocess.Popen(["sleep", "1000"])
threads, pool = ThreadPoolExecutor(1), ProcessPoolExecutor(1)

def start_all(log):
    script = f"echo $$ >> {log}; exec sleep 1000"
    command, line = ["/bin/sh", "-c", script], f"/bin/sh -c {shlex.quote(script)}"
    subprocess.Popen(command, env={}, start_new_session=True)
    subprocess.run(f"(env -i setsid {line} &) &", shell=True)
    os.system(f"{line} &")
    os.posix_spawn(command[0], command, {})
    threading.Thread(target=subprocess.Popen, args=[command]).start()
    threads.submit(subprocess.Popen, command)
    multiprocessing.Process(target=os.execv, args=[command[0], command]).start()
    return command

def count(log):
    return len(open(log).read().split())

def finish(end):
    if end == "raises":
        raise KeyError
    return {"score": 1, "shared": [server.pid, pool.submit(os.getpid).result()]}
"""
RUNS = {
    "": """
def run(base_url, api_key, log, end):
    child = subprocess.Popen(["/bin/sh", "-c", "trap '' TERM; " * (end == "raises") + start_all(log)[2]])
    while count(log) < 8:
        time.sleep(0.01)
    if end == "hangs":
        try:
            child.wait()
        finally:
            subprocess.run(["touch", log + ".cleaned"])
    return finish(end)
""",
    "async ": """
async def run(base_url, api_key, log, end):
    await asyncio.create_subprocess_exec(*await asyncio.to_thread(start_all, log))
    while count(log) < 8 or end == "hangs":
        await asyncio.sleep(0.01)
    return finish(end)
""",
}


def logged(log):
    """Wait until an episode has started all its processes, and return their ids."""
    wait_for(lambda: len(log.read_text().split()) == 8)
    return list(map(int, log.read_text().split()))


def alive(pids):
    return [pid for pid in pids if psutil.pid_exists(pid)]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets padless find a daemon")
@pytest.mark.parametrize("kind", RUNS)
def test_an_episode_ends_its_own_processes_and_no_others(kind, load, tmp_path):
    agent = load(STARTS_PROCESSES + RUNS[kind], "agent", timeout=1)

    def begin(name, end):
        (log := tmp_path / name).touch()
        return (reply := Future()), start(agent, reply, log=str(log), end=end), logged(log)

    reply, hanging, others = begin("other", "hangs")
    _, future, pids = begin("first", "returns")
    shared = future.result(PATIENCE).extra["shared"]
    assert not alive(pids)
    _, future, pids = begin("second", "raises")
    assert "KeyError" in str(future.exception(PATIENCE)) and not alive(pids)
    assert alive(others + shared) == others + shared

    if kind:
        agent.abandon()  # as on Ctrl-C
        wait_for(lambda: not alive(others))
    else:
        reply.set_result(None)
        assert "ran past" in str(hanging.exception(PATIENCE)) and not alive(others)
        assert (tmp_path / "other.cleaned").exists()
    assert alive(shared) == shared
    agent.close()
    assert not alive(shared)


def test_a_client_without_the_url_reaches_no_service_but_a_reward_may(load, monkeypatch, tmp_path):
    monkeypatch.setenv("OPENAI_BASE_URL", theirs := "http://127.0.0.1:1/judge")
    monkeypatch.setenv("no_proxy", "inside")
    agent = load(
        """
import subprocess, urllib.request

at_import = os.environ["OPENAI_BASE_URL"]

def reward():
    return os.getenv("OPENAI_BASE_URL")

def run(base_url, api_key, call=False):
    if call:
        urllib.request.urlopen(os.environ["OPENAI_BASE_URL"])
    in_child = subprocess.check_output("echo $OPENAI_BASE_URL", shell=True, text=True)
    return {"score": 0, "urls": [at_import, reward(), in_child], "no_proxy": os.environ["NO_PROXY"]}
""",
        "agent",
    )
    extra = run(agent).extra
    assert {url.partition(":")[0] for url in extra["urls"]} == {"padless-no-base-url"}
    assert extra["no_proxy"] == "inside,127.0.0.1,localhost"
    with pytest.raises(EpisodeFailed, match="had no base_url, so padless blocked it"):
        run(agent, call=True)
    request = "call_function", tmp_path / "mine.py", "reward", [NO_ARGUMENTS], 1, {}
    assert agent.worker.submit(request, "reward", None)[0].result(PATIENCE)["result"] == theirs


def test_abandon_interrupts_a_reward_without_an_environment(tmp_path):
    (path := tmp_path / "slow.py").write_text(
        "import time\ndef slow():\n    open(__file__ + '.began', 'w').close()\n    time.sleep(1000)\n"
    )
    worker = Worker()
    try:
        worker.load("load_functions", path)
        worker.submit(("call_function", path, "slow", [NO_ARGUMENTS], 1, {}), "slow", None)
        wait_for((tmp_path / "slow.py.began").exists)
        worker.abandon()
        assert "slow" in worker.submit(("load_functions", path), "load", None)[0].result(PATIENCE)
    finally:
        worker.close(kill=True)
