"""`reward=file`: calling a user's reward function, and explaining mistakes in it."""

import pytest

from padless.envs.run_context import RunContext
from padless.errors import UserError
from tests.rewards.helpers import completion


@pytest.mark.parametrize("prefix", ["", "async "])
@pytest.mark.parametrize(
    "source",
    [
        "def reward(prompt, completion, **row): return row['bonus'] and len(completion) + row['bonus']",
        "def reward(p, c, bonus, absent=0): return bonus and len(c) + bonus + absent",
        "def reward_batch(prompts, texts, bonus): return [b and len(t) + b for t, b in zip(texts, bonus)]",
    ],
)
def test_single_batched_and_async_functions_give_the_same_scores(load, prefix, source):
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


@pytest.mark.parametrize(
    "source",
    [
        "def reward(completion, answer, **row): return completion + answer + row['prompt'] == 'CAP'",
        "def reward(answer, completion, /): return completion + answer == 'CA'",
        "def reward(completion): return completion == 'C'",
        "def reward(_, completion): return completion == 'C'",
        "def reward(prompt, *args): return args == ('C',)",
        "def inner(completion, answer, **row): return completion + answer == 'CA'\n"
        "def reward(*args, **kwargs): return inner(*args, **kwargs)",
        "def reward(completion, question, **row): return completion + question == 'CP'",
        "def reward(question, response): return question + response == 'PC'",
        "def reward(**row): return row['prompt'] + row['completion'] == 'PC'",
        "def reward_batch(completions, answer, **kwargs): return [completions + answer == ['C', 'A']]",
        "def reward_batch(completions, prompts): return [completions + prompts == ['C', 'P']]",
    ],
)
def test_arguments_bind_by_name(load, source):
    rewards = load(source, context=RunContext(prompt_columns=("question",)))
    assert rewards([completion("C", "P", answer="A")])[0].total == 1


def test_a_returned_dict_gives_the_score_and_its_other_entries_are_logged(load):
    rewards = load("def reward(completion): return {'score': 2, 'ok': True, 'why': 'short', 'gap': 1e999}")
    (score,) = rewards([completion("")])
    assert (score.total, score.extra) == (2, {"file/ok": True, "file/why": "short", "file/gap": None})
    rewards = load("def reward_batch(completions): return {'score': [1, None], 'size': (3, 4)}")
    scores = rewards([completion("")] * 2)
    assert [(score.parts["file"], score.extra["file/size"]) for score in scores] == [(1, 3), (None, 4)]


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
        ("return {'reward': 1}", "under `score`"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "ended with status 137"),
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
        ("def reward(prompt, *, solution): return 1", "nothing to score"),
        ("def reward(completions, solution, **kwargs): return [1]", r"reward\.functions=\[reward\]"),
        ("def reward(response, solution): return 1", "`solution` could be the completion"),
        ("def reward(prompt, solution, **row): return 1", "`solution` could be the completion"),
        ("def reward(target, completion): return 1", "needs `target`.*: solution"),
        ("def reward(response, ground_truth): return 1", "`response` would get the prompt"),
        ("def reward_batch(texts, gold_answers): return [1]", "`gold_answers` would get the completion"),
        ("def reward(text, question): return 1", "`question` could be the completion"),
        ("def reward(*args): return 1", "nothing to score"),
        ("import no_such_module", r"Cannot import.*no_such_module.*line 2"),
        ("def reward(:", "SyntaxError"),
        ("def reward(prompt, completion, answer): return 1", "needs `answer`.*: solution"),
    ],
)
def test_an_invalid_reward_file_is_refused_before_training(load, source, message):
    with pytest.raises(UserError, match=message):
        load(source, context=RunContext(prompt_columns=("question",))).check(
            completion("", solution="4").example
        )


def test_a_batched_function_must_return_one_score_per_completion(load):
    with pytest.raises(UserError, match=r"reward_batch\(\).*list of 2 scores"):
        load("def reward_batch(prompts, completions): return [1]")([completion("")] * 2)


def test_async_reward_calls_overlap_up_to_the_concurrency_limit(load):
    rewards = load(
        "import asyncio\nrunning = set()\n"
        "async def reward(prompt, completion):\n"
        "    running.add(completion)\n"
        "    count = len(running)\n"
        "    await asyncio.sleep(0.01)\n"
        "    running.remove(completion)\n"
        "    return count",
        concurrency=3,
    )
    assert max(score.total for score in rewards([completion(str(n)) for n in range(9)])) == 3


def test_a_reward_file_may_import_a_local_module_and_use_sigalrm(load, tmp_path):
    (tmp_path / "near.py").write_text("from signal import *\nsignal(SIGALRM, print)\nHALF = 0.5")
    assert load("import near\ndef reward(p, c): return near.HALF")([completion("")])[0].total == 0.5
