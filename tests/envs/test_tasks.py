"""The built-in environments and their datasets, with scripted replies."""

import json
import re
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from padless.config import EnvConfig
from padless.data.builtin_tasks import CALCULATOR_TOOL, generate_calculator, generate_drawers, open_task
from padless.envs.environments import Environments
from padless.envs.run_context import RunContext
from padless.envs.tasks.calculator import calculator
from padless.envs.tasks.drawers import Environment
from padless.errors import UserError

GAMES = generate_drawers("prompts", 20, 0)[0]


def play(row, first, second=""):
    game = Environment()
    game.reset(**row, seed=0)
    turns = [game.step(first)]
    return turns if turns[0][2] else [*turns, game.step(second)]


def right_drawer(row):
    paper = re.search(r"Where is the (\w+)", row["prompt"])[1]
    return re.search(rf"The {paper} is in the (\w+) drawer", row["prompt"])[1]


def test_the_toy_drawer_game_shows_the_answer_only_after_a_right_move_and_rewards_the_last_turn():
    for row in GAMES:
        assert row["answer"] not in row["prompt"]
        for colour, held in row["drawers"].items():
            (shown, early, _), (_, reward, done) = play(row, f"In the {colour.title()} one.", held["city"])
            assert held["city"] in shown and early == 0 and done
            assert reward == (row["answer"] in shown) == (colour == right_drawer(row))


def test_the_toy_drawer_game_scores_two_guesses_zero_and_extra_words_less():
    row = GAMES[0]
    colour, cities = right_drawer(row), [held["city"] for held in row["drawers"].values()]
    assert play(row, " or ".join(row["drawers"])) == play(row, "") == [("", 0, True)]
    replies = [" ".join(cities), "", f"It is {row['answer']}, really.", f"{row['answer'].lower()}."]
    assert [play(row, colour, reply)[1][1] for reply in replies] == [0, 0, 0.25, 1]


@pytest.mark.parametrize(
    ("rows", "task"), [(generate_drawers, r"The \w+ is in the \w+ drawer"), (generate_calculator, r"\d+")]
)
def test_held_out_toy_rows_are_the_same_for_every_seed_and_never_trained_on(rows, task):
    (train, held_out), (other, same) = rows("prompts", 3000, 0), rows("prompts", 5, 1)
    assert held_out == same and rows("prompts", 5, 0)[0] != other == rows("prompts", 5, 1)[0]
    trained, tested = ({frozenset(re.findall(task, r["prompt"])) for r in part} for part in (train, held_out))
    assert not trained & tested


def test_the_toy_dataset_cities_is_unchanged_so_that_old_checkpoints_resume():
    assert [source.digest[:12] for source in open_task("cities", "pairs", 120, 0)] == [
        "be3c84461448",
        "7219a49c9f80",
    ]


@pytest.mark.parametrize(("name", "kind"), [("drawers", "replies"), ("calculator", "pairs")])
def test_a_toy_dataset_is_refused_by_a_recipe_whose_columns_it_lacks(name, kind):
    with pytest.raises(UserError, match=f"env={name}"):
        open_task(name, kind, 4, 0)


def test_the_calculator_schema_is_the_same_in_sft_data_and_in_rl():
    with closing(Environments(EnvConfig("tools", "builtin:calculator"), None, RunContext())) as environments:
        assert json.dumps(environments.tools) == json.dumps([CALCULATOR_TOOL])


def test_tool_results_in_the_sft_data_equal_the_calculators_real_output():
    rows = generate_calculator("replies", 40, 0)[0]
    assert sum("tools" in row for row in rows) == 30
    for question, *between, reply in (row["messages"] for row in rows):
        text = question["content"]
        signs = {"buys": "+", "sells": "-", "boxes": "*", "divided": "/"}
        (sign,) = (sign for word, sign in signs.items() if word in text)
        result = calculator(sign.join(re.findall(r"\d+", text)))
        assert reply["content"] == f"It is {result}."
        if between:
            call, returned = between
            assert (
                calculator(**call["tool_calls"][0]["function"]["arguments"]) == returned["content"] == result
            )


@pytest.mark.parametrize(
    ("expression", "result"),
    [("347 * 89", "30883"), (" -(1+2)*4 ", "-12"), ("0.1 + 0.2", "0.3"), ("7/2", "3.5"), (12, "12")],
)
def test_the_calculator_computes_exact_results(expression, result):
    assert calculator(expression) == result


@pytest.mark.parametrize(
    "text",
    ["9**9**9", "1e999999999", "print(1)", "1/0", "", "...", "()", "2(3)", "(" * 200, "1+" * 101, None],
)
def test_the_calculator_refuses_all_but_arithmetic(text):
    with pytest.raises(ValueError, match=r"Use only|by zero"):
        calculator(text)


@settings(derandomize=True, deadline=None)
@given(st.text("019.+-*/() e", max_size=12))
def test_the_calculator_returns_a_short_result_or_a_usage_message(text):
    try:
        assert len(calculator(text)) < 25
    except ValueError as error:
        assert str(error).endswith(("characters.", "zero."))
