import signal
import time

import pytest

from padless.config import RewardConfig
from padless.errors import UserError
from padless.rewards import load_rewards
from tests.rewards.helpers import completion

IMPORTS = "import asyncio, re, signal, sys, time, numpy, torch\n"


@pytest.fixture
def load(tmp_path):
    def load(source, **settings):
        (tmp_path / "mine.py").write_text(IMPORTS + source)
        return load_rewards(RewardConfig({"file": 1.0}, str(tmp_path / "mine.py"), **settings))

    return load


@pytest.mark.parametrize("prefix", ["", "async "])
@pytest.mark.parametrize(
    "source",
    [
        "def reward(prompt, completion, **row): return row['bonus'] and len(completion) + row['bonus']",
        "def reward(p, c, bonus, absent=0): return bonus and len(c) + bonus + absent",
        "def reward_batch(prompts, texts, bonus): return [b and len(t) + b for t, b in zip(texts, bonus)]",
    ],
)
def test_every_form_gives_the_same_scores(load, prefix, source):
    rewards = load(prefix + source)
    rows = [("ab", 0.5), ("abc", None), ("", 1)]
    completions = [completion(text, bonus=bonus, other="x") for text, bonus in rows]
    for _ in range(2):
        assert [score.parts["file"] for score in rewards(completions)] == [2.5, None, 1.0]


def test_the_function_sees_the_row_and_cannot_change_it(load):
    rewards = load(
        "def reward(prompt, completion, **row):\n"
        "    assert row == {'answer': '007', 'completion_ids': [5, 6, 0], 'truncated': True}\n"
        "    prompt.append({'role': 'assistant', 'content': completion})\n"
        "    return len(prompt) if completion == 'mine' else 0"
    )
    one = completion("mine", [{"role": "user", "content": "Hi"}], truncated=True, answer="007")
    one.example.row["completion"] = "the data's own"
    assert [score.total for score in rewards([one, one])] == [2, 2]


@pytest.mark.parametrize("value", ["True", "numpy.True_", "numpy.float32(1)", "torch.tensor(1.0)"])
def test_any_kind_of_number_is_a_float(load, value):
    (score,) = load(f"def reward(prompt, completion): return {value}")([completion("")])
    assert (type(score.parts["file"]), score.total) == (float, 1.0)


@pytest.mark.parametrize("prefix", ["", "async "])
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 1 / 0", r"ZeroDivisionError.*line 2"),
        ("raise TimeoutError('judge')", "TimeoutError: judge"),
        ("sys.exit(0)", "SystemExit"),
        ("return float('nan')", "returned nan"),
        ("return '1.0'", "returned '1.0'"),
        ("return [1.0]", r"returned \[1.0\]"),
    ],
)
def test_errors_name_the_function_and_the_example(load, prefix, body, message):
    with pytest.raises(UserError, match=message) as error:
        load(f"{prefix}def reward(prompt, completion): {body}")([completion("\x1b[2J")] * 2)
    assert "reward() in" in str(error.value)
    assert r"example 7 (prompt 'Question?', completion '\x1b[2J')" in str(error.value)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def score(prompt, completion): return 1", "must define reward"),
        ("def reward(completion): return 1", "prompt and the completion first"),
        ("import no_such_module", r"Cannot import.*no_such_module.*line 2"),
        ("def reward(:", "SyntaxError"),
        ("def reward(prompt, completion, answer): return 1", "needs `answer`.*: solution"),
    ],
)
def test_mistakes_are_found_before_training(load, source, message):
    with pytest.raises(UserError, match=message):
        load(source).check(completion("", solution="4").example)


def test_a_batch_needs_one_score_a_completion(load):
    with pytest.raises(UserError, match=r"reward_batch\(\).*list of 2 scores"):
        load("def reward_batch(prompts, completions): return [1]")([completion("")] * 2)


SLOW = [
    "def reward(p, c): time.sleep(30)",
    "def reward(p, c): signal.alarm(0); time.sleep(30)",
    "def reward(p, c):\n    try: time.sleep(30)\n    except: return 0",
    "async def reward(p, c): await asyncio.sleep(30)",
    "async def reward(p, c): time.sleep(30)",
]


@pytest.mark.parametrize("source", [*SLOW, "def reward(p, c): re.match('(a+)+b', 'a' * 40)"])
def test_time_limit(load, source):
    rewards, start, handler = load(source, timeout=0.05), time.monotonic(), signal.getsignal(signal.SIGALRM)
    with pytest.raises(UserError, match=r"reward\.timeout=0\.05 s on example 7"):
        rewards([completion("")] * 2)
    assert time.monotonic() - start < 10
    assert signal.getsignal(signal.SIGALRM) == handler


@pytest.mark.parametrize("source", SLOW)
def test_a_stop_interrupts_a_slow_call(load, source):
    rewards, start = load(source), time.monotonic()
    assert len(rewards([completion("")] * 3, stop=lambda: time.monotonic() > start + 0.05)) == 3
    assert time.monotonic() - start < 10


def test_async_calls_overlap_up_to_the_limit(load):
    rewards = load(
        "running = set()\n"
        "async def reward(prompt, completion):\n"
        "    running.add(completion)\n"
        "    count = len(running)\n"
        "    await asyncio.sleep(0.01)\n"
        "    running.remove(completion)\n"
        "    return count",
        concurrency=3,
    )
    assert max(score.total for score in rewards([completion(str(n)) for n in range(9)])) == 3


def test_a_file_may_import_its_neighbour_and_use_math_verify(load, tmp_path):
    (tmp_path / "reward_neighbour.py").write_text("from math_verify import parse, verify")
    rewards = load("from reward_neighbour import *\ndef reward(p, c): return verify(parse('0.5'), parse(c))")
    assert rewards([completion("1/2")])[0].total == 1
