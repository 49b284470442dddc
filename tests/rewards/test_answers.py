"""The built-in rewards `f1`, `exact` and `math`."""

import pytest

from padless.chat.fields import VerbatimFloat
from padless.config import RewardConfig
from padless.envs.run_context import RunContext
from padless.errors import UserError
from padless.rewards.combined import load_rewards
from tests.rewards.helpers import completion


def score(name, text, answer, **more):
    (result,) = load_rewards(RewardConfig({name: 1.0}))([completion(text, answer=answer, **more)])
    return result.parts[name]


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("**Paris**.", "paris", 1),
        ("It is Paris", "Paris", 0.5),
        ("Paris Paris Paris", "Paris", 0.5),
        ("", "Paris", 0),
        ("A", "A", 1),
        ("42.", 42, 1),
        ("3.5", "-3.5", 0),
        ("5.3", "3.5", 0),
        ("在北京", "北京", 0.8),
        ("+", "+", 1),
        ("NYC", ["New York", "NYC"], 1),
        ("<think>Rome? No.</think>Paris", "Paris", 1),
        ("<think>Paris", "Paris", 0),
        ("So: <answer>Paris</answer> it is", "Paris", 1),
        ("Paris", None, None),
    ],
)
def test_the_f1_reward_scores_word_overlap(text, answer, expected):
    assert score("f1", text, answer) == expected


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        (" new  york.\n", "New York", 1),
        ("It is Paris", "Paris", 0),
        ("7", "007", 0),
        ("C", "C++", 0),
        ("0", 0, 1),
        ("18", 18.0, 1),
        ("18.0", 18.0, 1),
        ("1.50", VerbatimFloat("1.50"), 1),
        ("1.5", VerbatimFloat("1.50"), 0),
        ("nan", float("nan"), None),
        ("A", "['A', 'B']", 0),
        ("So: <answer>A", "A", 1),
        ("<answer>A</answer> is in <answer> tags", "A", 1),
    ],
)
def test_the_exact_reward_matches_the_normalised_answer(text, answer, expected):
    assert score("exact", text, answer) == expected


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("A", "['A', 'B']", 1),
        ("it's", """['A' "it's"]""", 1),
        ("['A', 'B']", "['A', 'B']", 1),
        ("0", "[0, 1]", 0),
    ],
)
def test_a_list_of_answers_in_a_csv_cell_is_parsed(text, answer, expected):
    rewards = load_rewards(RewardConfig({"exact": 1.0}), context=RunContext(lists_are_text=True))
    assert rewards([completion(text, answer=answer)])[0].total == expected


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("9 * 2 = 18 dollars.", "She sells 16 - 7 = 9.\n#### 18", 1),
        ("She sells 9.", "She sells 16 - 7 = 9.\n#### 18", 0),
        ("The answer needs 2 steps.\n#### 18", 18, 1),
        ("It is 1000000", "#### 1,000,000", 1),
        ("It is $1,000,000.", "1000000", 1),
        ("It is 3", "#### -3", 0),
        (r"So \boxed{0.5}", r"\frac{1}{2}", 1),
        (r"<answer>\sqrt{8}</answer>", r"2\sqrt{2}", 1),
        (r"\boxed{3, 2, 1}", r"\{1, 2, 3\}", 1),
        (r"Of 16, 17 and 18 it is \boxed{18}", r"We add 2. So $\boxed{18}$.", 1),
        ("", "18", 0),
        ("#### 18\nThat took 3 steps.", "18", 1),
        ("#### **18** dollars, over 2 days", "18", 1),
        ("#### 17\nIt is not 18", "18", 0),
        ("#### 1. Add\n3 + 4\n#### 2. Double\nSo it is 14", "14", 1),
        (r"\boxed{17}, no wait, \boxed{18}", "18", 1),
        (r"\boxed{18}. That is wrong: \boxed{17}", "18", 0),
        (r"\boxed{1} and also \boxed{2}", "1, 2", 1),
        ("#### **1. Setup**\nx\n#### **2. Solve**\nThe answer is 18.", "18", 1),
        ("#### **1. Setup**\nx\n#### **2. Solve**\nThe answer is 18.", "2", 0),
        ("\\boxed{18}\n\n#### 2. Check\n9*2 works", "18", 1),
        ("\\boxed{no}\n\n#### Check\nIt holds", "no", 1),
        ("#### 1.1 Setup\nThe answer is 18.", "18", 1),
        ("#### (a) setup\nThe answer is 18.", "18", 1),
        ("#### 1 Setup\nThe answer is 18.", "18", 1),
        ("#### 9 eggs * $2 = $18", "18", 1),
        ("#### 18 dollars\nThat took 3 steps.", "18", 1),
        ("#### 18. That took 3 steps.", "18", 1),
        ("#### Answer: 18\nThat took 3 steps.", "18", 1),
        ("#### 17 and 18", "17", 0),
        ("It holds.\n#### yes", "yes", 1),
        ("#### B", "B", 1),
        ("#### x^2", "x^2", 1),
        ("\\boxed{17}\n\\boxed{18}", "18", 1),
        ("\\boxed{1}\n\\boxed{2}", "1, 2", 1),
        (r"\boxed{\{3,4\}}. No: \boxed{\{1,2\}}", r"\{1,2\}", 1),
        ("\\boxed{18}\nI put it in a box, not <answer> tags.", "18", 1),
        (r"\boxed{m \cdot a}", "ma", 1),
        (r"\boxed{IR}", "RI", 1),
        (r"\boxed{r a}", "ar", 1),
        ("ON", "NO", 0),
        ("+6", "6", 1),
        ("It is +6.", "6", 1),
        ("\u22126", "-6", 1),
        ("It is \u22126.", "6", 0),
        ("0.00001", 1e-05, 1),
        ("It is 1e-5.", "0.00001", 1),
        ("1", "1e-05", 0),
        (r"\boxed{2e-1}", "2e - 1", 1),
        ("0.0000002", "0.0000001", 0),
        ("1.0000002", "1.0000001", 0),
        (r"\boxed{2 \times 10^{-20}}", r"1 \times 10^{-20}", 0),
        ("0.333333", r"\frac{1}{3}", 1),
        ("0.3", 0.1 + 0.2, 1),
        ("on", "no", 0),
        (r"\boxed{\text{No}}", "no", 1),
        (r"\boxed{yx}", "xy", 1),
    ],
)
def test_the_math_reward_accepts_only_equivalent_answers(text, answer, expected):
    assert score("math", text, answer) == expected


@pytest.mark.parametrize(
    "text",
    [
        "17, 18, 19",
        "15 16 17 18",
        "16\n17\n18",
        "The answer is 18, 19, or 20",
        "It is 17 or 18.",
        r"\boxed{17, 18}",
        r"\boxed{17} or \boxed{18}",
        "#### 17 or 18",
        "#### 17 and 18",
        r"\boxed{16}, \boxed{17}, \boxed{18}",
    ],
)
def test_math_scores_zero_for_a_list_of_guesses(text):
    assert score("math", text, "18") == 0


def test_math_scores_zero_when_grading_times_out(monkeypatch):
    assert score("math", "18", "18") == 1
    with monkeypatch.context() as patch:
        patch.setattr("padless.rewards.answers.MATH_TIMEOUT_SECONDS", 0.2)
        assert score("math", r"\boxed{5^{5^{5^{5^5}}}}", "18") == 0


def test_math_scores_zero_for_a_truncated_completion():
    assert score("math", "So far we have 18", "18", truncated=True) == 0


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"solution": "4", "id": 1}, r"example 7 .* solution, id.*data\.columns\.answer"),
        ({"answer": {}}, "text"),
    ],
)
def test_a_row_without_a_usable_answer_is_refused(row, message):
    with pytest.raises(UserError, match=message):
        load_rewards(RewardConfig({"f1": 1.0})).check(completion("", **row).example)
