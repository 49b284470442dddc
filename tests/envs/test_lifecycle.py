"""An environment instance waits for a free slot, and is closed exactly once however its episode ends."""

import random
import sys
import time
from pathlib import Path

import pytest

from padless.batch import Reply
from padless.envs.environments import EnvironmentFailed
from padless.envs.semaphore import FutureSemaphore
from padless.worker.client import workers_peak_gib
from tests.envs.helpers import PATIENCE, example, results, say, started
from tests.envs.scripted import run_episodes

# `log` gets a + for each instance that is made, and a - for each that is closed.
SESSION = """
import pathlib, sqlite3
LOG = os.open(pathlib.Path(__file__).with_name("log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)

class Session:
    def __init__(self):
        os.write(LOG, b"+")
        self.is_open = True
    ASYNC def reset(self, number=0, in_reset="0", in_step="0", in_close="0"):
        self.number, self.in_step, self.in_close = number, in_step, in_close
        self.db = sqlite3.connect(":memory:")
        eval(in_reset)
    ASYNC def step(self, reply):
        eval(self.in_step)
        return "", 1, True
    ASYNC def close(self):
        self.db.close()  # which works on no other thread
        self.is_open = False
        os.write(LOG, b"-")
        eval(self.in_close)

def one(environment): return environment.number * environment.is_open
def batch(completions, **kwargs):
    return [len(completions) * 100 + one(each) for each in kwargs["environments"]]
"""
PLAIN, ASYNC = SESSION.replace("ASYNC ", ""), SESSION.replace("ASYNC", "async")


def log_of(environments):
    return Path(environments.cfg.path).with_name("log").read_text()


def most_alive(log):
    return max(log.count("+", 0, end) - log.count("-", 0, end) for end in range(len(log)))


@pytest.mark.parametrize(
    ("source", "settings"),
    [(PLAIN, {}), (ASYNC, {}), (PLAIN, {"main_thread": True})],
    ids=["plain", "async", "main thread"],
)
@pytest.mark.parametrize("functions", [[], ["one"]])
def test_concurrency_limits_open_environments_and_each_is_closed_after_scoring(
    source, settings, functions, load
):
    sessions = load(source, concurrency=4, **settings)
    _, scores = run_episodes(sessions, [{"number": n} for n in range(7)], samples=6, functions=functions)
    assert [score.total for score in scores] == [1 + n * len(functions) for n in range(7) for _ in range(6)]
    log = log_of(sessions)
    assert (log.count("+"), log.count("-")) == (42, 42) and 1 < most_alive(log) <= 4
    sessions.close()
    assert log_of(sessions) == log


@pytest.mark.parametrize(("concurrency", "together"), [(256, 12), (7, 6), (1, 3)])
def test_a_batched_reward_gets_all_episodes_of_as_many_prompts_as_concurrency_allows(
    concurrency, together, load
):
    sessions = load(PLAIN, concurrency=concurrency)
    _, scores = run_episodes(sessions, [{"number": n} for n in range(4)], samples=3, functions=["batch"])
    assert [score.parts["batch"] for score in scores] == [together * 100 + n // 3 for n in range(12)]
    assert most_alive(log_of(sessions)) == together


@pytest.mark.parametrize("source", [PLAIN, ASYNC], ids=["plain", "async"])
@pytest.mark.parametrize("method", ["reset", "step", "close"])
def test_after_an_error_all_environments_are_closed_and_their_concurrency_slots_freed(source, method, load):
    sessions = load(source.replace("self.db.close()", ""), concurrency=3)  # `reset` may not have run
    with pytest.raises(EnvironmentFailed, match=rf"example 1: {method}\(\) .* ZeroDivisionError"):
        run_episodes(sessions, [{}, {f"in_{method}": "1 / 0"}, *[{}] * 6])
    assert len(run_episodes(sessions, [{}] * 4)[0]) == 4
    sessions.close()
    assert log_of(sessions).count("+") == log_of(sessions).count("-")


def test_idle_and_busy_environments_are_both_closed_at_shutdown(load):
    sessions = load(PLAIN.replace("self.db.close()", "time.sleep(0.05)"))
    for code in ("time.sleep(600)", "[0 for _ in iter(int, 1) if 0]"):
        sessions.step(started(sessions, in_step=code), Reply(""))
    started(sessions)
    sessions.close()
    assert log_of(sessions) == "+++---"


@pytest.mark.parametrize("source", [PLAIN, ASYNC], ids=["plain", "async"])
def test_an_environment_under_construction_is_closed_when_its_constructor_returns(source, load, tmp_path):
    wait = "while not os.path.exists(__file__ + '.go'): time.sleep(0.01)"
    sessions = load(source.replace("self.is_open = True", wait).replace("self.db.close()", ""))
    sessions.reset(example(), 0)
    while not log_of(sessions):
        time.sleep(0.01)
    sessions.abandon()
    sessions.release([99]).result(PATIENCE)  # a round trip, so the worker has handled `abandon`
    (tmp_path / "mine.py.go").touch()
    sessions.close()
    assert log_of(sessions) == "+-"


def test_the_environment_built_only_to_find_a_factory_functions_class_is_closed(load):
    source = ASYNC.replace("self.db.close()", "self.in_close = '0'") + "Environment = lambda: Session()"
    assert log_of(load(source)) == "+-"


def test_a_close_method_is_a_tool_only_if_it_takes_an_argument(load):
    door = '\nclass A:\n    def reset(self): ...\n    def close(self{}):\n        """Shut.\n\n'
    door += '        Args:\n            door: Which.\n        """\n        return "shut"'
    session = load(door.format(""), "tools")
    assert session.tools is None and "not found" in results(session, started(session), ("close", {}))[0]
    room = load(door.format(", door: str"), "tools")
    handle = started(room)
    assert results(room, handle, ("close", {"door": "a"})) == ["shut"]
    assert room.release([handle]).result(PATIENCE).done


def test_async_environments_hold_no_thread(load):
    games = load(ASYNC.replace('return "", 1,', 'return "", threading.active_count(),'), concurrency=300)
    handles = [started(games) for _ in range(300)]
    assert say(games, handles[0], "").reward < 10


def test_the_semaphore_is_fifo_and_can_be_released_from_a_callback():
    slots = FutureSemaphore(3)
    first, large, small = slots.acquire(2), slots.acquire(5), slots.acquire(1)
    assert [each.done() for each in (first, large, small)] == [True, False, False]
    slots.release(first)
    assert (large.done(), small.done()) == (True, False)
    waiting = [slots.acquire(2) for _ in range(5000)]
    for permit in waiting:
        permit.add_done_callback(slots.release)
    slots.release(large)
    assert all(permit.done() for permit in waiting)


@pytest.mark.skipif(sys.platform != "linux", reason="it is read from /proc")
def test_the_peak_memory_of_the_environment_subprocess_is_counted(load):
    games = load(PLAIN)
    before = workers_peak_gib()
    started(games, in_reset="b'x' * 2**27")
    assert workers_peak_gib() - before == pytest.approx(1 / 8, abs=0.03)


@pytest.mark.parametrize("settings", [{}, {"main_thread": True}])
def test_an_episode_that_seeds_random_has_a_generator_of_its_own(settings, load):
    games = load(
        "\nimport random\nfrom random import random as draw\nclass Game:\n"
        "    def reset(self, seed): random.seed(seed)\n"
        "    async def step(self, reply): return '', draw(), False",
        **settings,
    )
    handles = [started(games, seed=seed) for seed in (1, 1, 2)]
    generators = [random.Random(seed) for seed in (1, 1, 2)]
    drawn = [say(games, handle, "").reward for handle in handles * 2]
    assert drawn == [generator.random() for generator in generators * 2]
