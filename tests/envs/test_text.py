"""`env=text`, and what all environments share: finding the class, calling `reset`, and reporting errors."""

import re

import pytest

from padless.config import EnvConfig, validate
from padless.envs.environments import EnvironmentFailed, EnvResult
from padless.envs.run_context import RunContext
from padless.errors import UserError
from tests.envs.helpers import PATIENCE, example, say, started

ECHO = """
class Game:
    def reset(self, **row):
        self.turns = 0
        return eval(row["opening"]) if "opening" in row else repr(sorted(row.items()))
    def step(self, reply):
        self.turns += 1
        return eval(reply)
"""


def test_each_episode_gets_its_own_environment_object(load):
    games = load(ECHO)
    first, second = started(games), started(games)
    turns = [say(games, handle, "str(self.turns), 1, False") for handle in (first, first, second)]
    assert [turn.messages for turn in turns] == [[{"role": "user", "content": text}] for text in "121"]
    assert (turns[0].reward, turns[0].done, games.tools, games.gives_reward) == (1.0, False, None, True)
    assert turns[0].seconds > 0
    assert games.finish(first).result(PATIENCE) == EnvResult(done=True)
    assert say(games, first, "None, 'torch' in sys.modules, True").reward == 0


def test_reset_gets_the_row_and_a_seed(load):
    games = load(ECHO, context=RunContext(columns=("level", "rare"), prompt_columns=("question",)))

    def given(**row):
        return dict(eval(games.reset(example(**row), 5)[1].result(PATIENCE).opening))

    assert given(level=2) == {"prompt": "Play.", "question": "Play.", "level": 2, "rare": None, "seed": 5}
    assert given(seed=0)["seed"] == 0
    assert given(data_completion="Rome")["completion"] == "Rome"


def test_reset_gets_only_the_arguments_in_its_signature(load):
    games = load(
        "\nclass Environment:"
        "\n    async def reset(self, level, /, seed, hint='none'): return f'{level} {seed} {hint}'"
        "\n    def step(self, reply): ..."
    )
    assert games.reset(example(level=2, other=1), 5)[1].result(PATIENCE).opening == "2 5 none"
    with pytest.raises(UserError, match=r"reset\(\) in .*mine.py needs `level`, which example 7 lacks"):
        games.check(example(other=1))
    with pytest.raises(EnvironmentFailed, match="needs `level`"):
        started(games, other=1)


def test_step_results_are_converted_or_rejected_with_a_reason(load):
    games = load(ECHO + "import numpy as np")
    handle, listed = started(games), [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]
    assert say(games, handle, f"{listed}, 0, 0").messages == listed
    outcome = say(games, handle, "np.str_('a'), np.float32(0.5), np.True_")
    assert (outcome.messages[0]["content"], outcome.reward, outcome.done) == ("a", 0.5, True)
    assert (type(outcome.reward), type(outcome.done)) == (float, bool)
    assert say(games, handle, "['a', 'b'], 0, 0").messages == [{"role": "user", "content": "ab"}]
    assert say(games, handle, "None, 1, True").messages == []
    [message] = say(games, handle, "[dict(role='user', content='a', seen={1}, cost=np.nan)], 0, 0").messages
    assert message == {"role": "user", "content": "a", "seen": "{1}", "cost": None}, "as the log can hold it"
    for returned, message in {
        "'a'": r"must return \(observation, reward, done\), not 'a'",
        "'a', 0, False, {}": "Leave out gym's info",
        "'a', 0, False, False, {}": "terminated or truncated",
        "'a', float('nan'), False": "finite number as the reward, not nan",
        "'a', None, False": "finite number",
        "'a', '1', False": "finite number",
        "'a', 0, 'no'": "True or False as done",
        "None, 0, False": "text, images or a list of messages",
        "self, 0, False": "text, images or a list of messages as the observation, not <mine.Game",
        "[1], 0, False": "a role and text",
        "[{'role': 'assistant', 'content': 'a'}], 0, False": "only the model writes assistant turns",
        "1 / 0": r"failed: ZeroDivisionError: division by zero \(line 8\)",
        "sys.exit('bye')": "failed: SystemExit: bye",
    }.items():
        with pytest.raises(EnvironmentFailed, match=rf"step\(\) in .*mine.py .*{message}"):
            say(games, handle, returned)
    with pytest.raises(EnvironmentFailed, match=r"reset\(\) .* must return text, images or None.*gym's"):
        started(games, opening="'a', {}")


def test_an_error_in_the_constructor_names_its_line(load):
    with pytest.raises(EnvironmentFailed, match=r"KeyError: 'key' \(line 9, in __init__\)"):
        started(load(ECHO + "    def __init__(self): {}['key']"))


GAME = "\n    def reset(self): return type(self).__name__\n    def step(self, reply): ..."


@pytest.mark.parametrize(
    "source",
    [
        f"\nfrom string import Template as Environment\nclass Chosen:{GAME}",
        f"\nclass Other:{GAME}\nclass Chosen(Other): ...\nEnvironment = lambda: Chosen()",
    ],
)
def test_the_environment_class_is_found(load, source):
    assert load(source).reset(example(), 0)[1].result(PATIENCE).opening == "Chosen"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "must define a class with a `reset` method"),
        (f"\nclass A:{GAME}\nclass B(A): ...", "A, B. Add the line `Environment = <class>`"),
        ("\nclass A:\n    def reset(self): ...", "a method step(self, reply), or be run with env=tools"),
        (f"\nclass A:{GAME}\n    def __init__(self, size): ...", "constructed without arguments"),
        ("\nimport absent", "No module named 'absent' (line 2)"),
    ],
)
def test_an_invalid_environment_file_is_refused_on_loading(load, source, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(source)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (EnvConfig("text"), "needs env.path"),
        (EnvConfig(path="a.py"), "env.path needs env=text or env=tools"),
        (EnvConfig(max_turns=3), "env.max_turns needs"),
        (EnvConfig("text", "a.py", response_template="qwen3"), "needs env=tools"),
        (EnvConfig("text", "absent.py"), "there is none"),
        (EnvConfig("text", "builtin:../environments"), "There is no env.path"),
    ],
)
def test_invalid_configs_are_refused(config, message):
    with pytest.raises(UserError, match=message):
        validate(config, "env.")
        config.file()
