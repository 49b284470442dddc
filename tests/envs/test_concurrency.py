"""Threads, the event loop, time limits, and a process that dies or is stuck."""

import concurrent.futures

import pytest

from padless.batch import Reply
from padless.envs.environments import EnvironmentFailed
from padless.worker import client
from tests.envs.helpers import PATIENCE, calling, example, results, say, started

SHELL = '''
import signal, sqlite3
barrier, async_barrier, gate, seen = threading.Barrier(8), asyncio.Barrier(8), threading.Event(), []

def spin():
    while True: pass

async def leave(): sys.exit(3)

class Shell:
    def __init__(self):
        self.db = sqlite3.connect(":memory:")
    def __del__(self):
        self.db.close()
        seen.append("freed")
    def reset(self, **row): ...
    def run(self, code: str):
        """Evaluate.

        Args:
            code: An expression.
        """
        return eval(code)
    async def wait(self, code: str):
        """Await.

        Args:
            code: An expression.
        """
        return await eval(code)
    def get_reward(self): time.sleep(60)
'''
QUERY = "self.db.execute('select 1').fetchone()"


def run(code, tool="run"):
    return tool, {"code": code}


@pytest.mark.parametrize("meet", [run("barrier.wait(30)"), run("async_barrier.wait()", "wait")])
def test_episodes_run_concurrently_and_each_keeps_its_thread(load, meet):
    shells = load(SHELL, "tools")
    futures = [shells.step(started(shells), calling(meet, run(QUERY))) for _ in range(8)]
    texts = [[message["content"] for message in future.result(PATIENCE).messages] for future in futures]
    assert sorted(texts) == [[str(number), "(1,)"] for number in range(8)]


def test_concurrency_limits_calls_and_queueing_does_not_count_towards_the_timeout(load):
    shells = load(SHELL, "tools", concurrency=2, timeout=0.3)
    handles = [started(shells) for _ in range(40)]
    call = run("(seen.append(1), time.sleep(0.025), len(seen), seen.pop())[2]")
    futures = [shells.step(handle, calling(call)) for handle in handles]
    assert {future.result(PATIENCE).messages[0]["content"] for future in futures} <= {"1", "2"}


def test_submitting_calls_does_not_block_when_the_pipe_is_full(load):
    games = load(
        "\nclass Game:\n    def reset(self, text): return text\n    def step(self, reply): sum(range(10**12))"
    )
    row = example(text="a" * 100_000)
    futures = [games.reset(row, 0)[1] for _ in range(100)]
    assert {len(future.result(PATIENCE).opening) for future in futures} == {100_000}
    games.step(0, Reply(""))  # from here on, nothing reads the pipe
    futures = [games.reset(row, 0)[1] for _ in range(100)]
    games.abandon()
    assert not concurrent.futures.wait(futures, 0).not_done
    games.worker.close(kill=True)


@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_tool_timeout_is_returned_to_the_model_and_the_episode_goes_on(load, concurrency):
    shells = load(SHELL, "tools", timeout=0.1, concurrency=concurrency)
    handle, slow = started(shells), [run("spin()"), run("asyncio.sleep(60)", "wait")]
    *errors, after = results(shells, handle, *slow, run(QUERY))
    assert errors == [str({"error": f"Tool {name} timed out after 0.1 seconds."}) for name in ("run", "wait")]
    assert after == "(1,)"
    error, exited, after = results(shells, handle, run("time.sleep(60)"), run("leave()", "wait"), run("1"))
    assert ("timed out" in error, exited, after) == (True, "{'error': '3'}", "1")
    with pytest.raises(EnvironmentFailed, match=r"get_reward\(\) .* ran past env.timeout=0.1 s"):
        shells.finish(handle).result(PATIENCE)


def test_the_error_of_a_tool_that_needs_the_main_thread_names_the_setting_for_it(load, capsys):
    call = run("int(signal.signal(signal.SIGALRM, signal.SIG_IGN))")
    threaded, on_main = load(SHELL, "tools"), load(SHELL, "tools", concurrency=1)
    assert all("error" in text for text in results(threaded, started(threaded), call, call))
    assert results(on_main, started(on_main), call) == ["0"]
    assert capsys.readouterr().err.count("env.concurrency=1") == 1
    with pytest.raises(EnvironmentFailed, match=r"env\.concurrency=1"):
        started(load("\nclass Client:\n    def reset(self): asyncio.get_event_loop()", "tools"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (run("os._exit(3)"), r"ended with status 3, in run\(\)"),
        (run("sum(range(10**12))"), r"stuck in run\(\)"),
        (run("time.sleep(60)", "wait"), r"stuck in wait\(\)"),
    ],
)
def test_a_dead_or_stuck_subprocess_fails_every_call(load, monkeypatch, call, message):
    shells = load(SHELL, "tools", timeout=0.2)
    handle = started(shells)
    monkeypatch.setattr(client, "STUCK_SECONDS", 0)
    with pytest.raises(EnvironmentFailed, match=message):
        results(shells, handle, call)
    with pytest.raises(EnvironmentFailed, match=message):
        started(shells)


def test_release_frees_an_environment_object_on_the_thread_that_created_it(load):
    shells = load(SHELL.replace('seen.append("freed")', "gate.set()"), "tools")
    first, second = started(shells), started(shells)
    shells.release([first, first, 99])
    assert results(shells, second, run("gate.wait(30)")) == ["True"]
    with pytest.raises(EnvironmentFailed, match="already been closed"):
        shells.finish(first).result(PATIENCE)
    shells.close()
    shells.release([second])


def test_new_episodes_run_after_cancelling_all_and_atexit_handlers_run_on_close(load, capsys):
    games = load(
        "\nimport atexit; atexit.register(print, 'bye')"
        "\nclass Game:\n    def reset(self): ...\n    def step(self, reply): return eval(reply)",
        concurrency=2,
    )
    stuck = [games.step(started(games), Reply("asyncio.sleep(600)"))]
    games.abandon()
    assert stuck[0].cancelled()
    assert say(games, started(games), "'a', 1, True").reward == 1
    games.close()
    assert capsys.readouterr() == ("bye\n", "")


GRADER = """
import signal

class Environment:
    def reset(self):
        pass
    def step(self, reply):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            return "", 1, True
        except Exception:
            return "", 0, True
"""


def test_except_exception_in_user_code_cannot_hide_that_an_alarm_needs_the_main_thread(load):
    threaded, on_main = load(GRADER), load(GRADER, concurrency=1)
    with pytest.raises(EnvironmentFailed, match=r"(?s)main thread.*env\.concurrency=1"):
        say(threaded, started(threaded), "4")
    assert say(on_main, started(on_main), "4").reward == 1
