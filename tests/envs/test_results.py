"""The length limit on an environment's output, the handling of tool errors, and the seed column."""

import json

import pytest

from padless.envs.environments import EnvironmentFailed, resolve_seed
from padless.envs.run_context import RunContext
from padless.envs.tools import BrokenToolDetector, ToolCallCounts
from tests.envs.helpers import results, started
from tests.envs.scripted import MAX_LENGTH, run_episodes

LIMITED = RunContext(max_length=MAX_LENGTH)
GAME = """
HUGE = " " * 10**7

class Game:
    def reset(self, opening="None", returns="0"):
        self.returns = returns
        return eval(opening)
    def step(self, reply): return eval(self.returns)
"""
SHELL = '''
import datetime, decimal, sqlite3
HUGE = "x" * 10**7

def fail(text): raise ValueError(text)

def run(code: str):
    """Evaluate.

    Args:
        code: An expression.
    """
    return eval(code)

tools = [run]

def seen(messages): return [each["content"] for each in messages if each["role"] == "tool"]
def contents(completions, **kwargs): return [{"score": 0, "seen": repr(seen(each))} for each in completions]
def texts(messages, completion): return {"score": 0, "seen": seen(messages)}
'''


def calls(*codes):
    return "\n".join(f"<call>run {json.dumps({'code': code})}</call>" for code in codes)


def logged_size(episode):
    return len(json.dumps([episode.completion.messages, episode.completion.example.prompt]))


def test_an_overlong_observation_ends_its_episode_and_is_truncated_in_the_log(load):
    games = load(GAME, context=LIMITED)
    ends = {
        "HUGE, 1, False": "out_of_room",
        "[dict(role='user', content=HUGE)], 1, False": "out_of_room",
        "[dict(role='user', content=[dict(type='text', text=HUGE)])], 1, False": "out_of_room",
        "[dict(role='user', content='a')] * 10**5, 1, False": "out_of_room",
        "HUGE, 1, True": "done",
        "[dict(role='user', content='a', page=HUGE)], 1, False": "out_of_turns",
    }
    episodes, _ = run_episodes(games, [*({"returns": each} for each in ends), {"opening": "'a' + HUGE"}])
    assert [episode.end for episode in episodes] == [*ends.values(), "dropped"]
    assert [len(episode.turn_lengths) for episode in episodes] == [1, 1, 1, 1, 1, 3, 0]
    assert episodes[4].completion.reward == 1 and max(map(logged_size, episodes)) < 5000
    assert "10,000,000 characters" in episodes[0].completion.messages[-1]["content"]
    with pytest.raises(EnvironmentFailed, match="KeyError") as caught:
        run_episodes(games, [{"returns": "{}[HUGE]"}])
    assert len(str(caught.value)) < 3000


@pytest.mark.parametrize(
    "codes",
    [
        ["HUGE"],
        ["[HUGE]"],
        ["HUGE.encode()"],
        ["[dict(type='text', text=HUGE)]"],
        ["fail(HUGE)"],
        ["HUGE[:30000]"] * 5,
    ],
)
def test_an_overlong_tool_result_ends_its_episode_and_is_truncated_in_the_log(codes, load, capsys):
    [episode], _ = run_episodes(load(SHELL, "tools", LIMITED), [{}], [calls(*codes), "Done."])
    assert (episode.end, episode.tool_calls) == ("out_of_room", len(codes))
    assert logged_size(episode) < (3000 if len(codes) == 1 else 40_000)
    assert len(capsys.readouterr().err) < 3000


def test_a_trl_style_reward_gets_the_list_that_a_tool_returned(load):
    """TRL's rule is `result if isinstance(result, list) else str(result)`."""
    codes = [
        "[(1, 'a')]",
        "[]",
        "[datetime.date(2020, 1, 2), {1: b''}]",
        "[dict(type='text', text='a')]",
        "(1,)",
    ]
    _, [score] = run_episodes(
        load(SHELL, "tools"), [{}], [calls(*codes), "Done."], functions=["contents", "texts"]
    )
    assert score.extra["contents/seen"] == (
        "[[(1, 'a')], [], [datetime.date(2020, 1, 2), {1: b''}], [{'type': 'text', 'text': 'a'}], '(1,)']"
    )
    assert score.extra["texts/seen"] == [*codes[:3], "a", "(1,)"]


def test_a_tools_errors_are_printed_once_and_malformed_calls_do_not_count_as_its_failures(load, capsys):
    shell = load(SHELL, "tools")
    mistakes = [("run", {"cod": "1"}), ("walk", {}), ("run", {}, "Not JSON.")]
    results(shell, started(shell), *[("run", {"code": "fail('no session')"})] * 3, *mistakes)
    [(tool, counts)] = shell.tool_call_counter.pop_counts().items()
    assert (tool, counts.succeeded, counts.failed, counts.last_error_type) == ("run", 0, 3, "ValueError")
    [line] = capsys.readouterr().err.splitlines()
    assert "run() in" in line and "ValueError: no session" in line


def test_a_run_stops_only_after_consecutive_steps_in_which_every_tool_call_failed():
    def stops(*steps, limit=3):
        detector = BrokenToolDetector()
        return [
            bool(detector.record_step([{}, {"run": ToolCallCounts(*step, "Error")}], limit)) for step in steps
        ]

    assert stops((0, 9), (0, 0), (0, 9), (0, 9)) == [False, False, False, True]
    assert not any(stops((0, 9), (0, 9), (1, 99), (0, 9), (0, 9)))
    assert stops(*[(0, 2)] * 5) == [False] * 4 + [True]
    assert not any(stops(*[(0, 99)] * 5, limit=None))


@pytest.mark.parametrize(
    ("first_step", "error_type", "is_broken"),
    [
        ((30, 2), "RuntimeError", True),
        ((0, 0), "ConnectionRefusedError", True),
        ((0, 0), "NeedsMainThread", True),
        ((0, 9), "ValueError", False),
        ((10, 90), "ValueError", False),
    ],
)
def test_a_broken_tool_stops_a_run_though_another_works(first_step, error_type, is_broken):
    detector = BrokenToolDetector()
    *earlier, last = (
        detector.record_step(
            [{"note": ToolCallCounts(9)}, {"search": ToolCallCounts(*step, "No.", error_type)}], 3
        )
        for step in (first_step, (0, 4), (0, 4), (0, 4))
    )
    assert not any(earlier)
    assert last.startswith("All 12 search() calls of the last 3 steps failed") if is_broken else not last


@pytest.mark.parametrize(
    ("cell", "in_json", "seed"),
    [
        *[
            ("7", 7, 7),
            (" -7 ", -7, -7),
            ("7.0", 7.0, 7),
            ("0", 0, 0),
            ("0.5", 0.5, 0.5),
            ("red", "red", "red"),
        ],
        *[
            (str(2**70 + 1), 2**70 + 1, 2**70 + 1),
            ("", None, 99),
            ("NaN", float("nan"), 99),
            ("NULL", "", 99),
        ],
    ],
)
def test_a_seed_column_gives_the_same_seed_in_csv_and_in_json(cell, in_json, seed):
    seeds = (
        resolve_seed(cell, default=99, from_table=True),
        resolve_seed(in_json, default=99, from_table=False),
    )
    assert list(map(repr, seeds)) == [repr(seed)] * 2
    assert resolve_seed("007", 99, from_table=False) == "007"
