"""`reward=math` on amounts, percentages, times, dates, ranges and ratios."""

import subprocess
import sys

import pytest

from padless.rewards.maths import math_match

# An answer, replies that give it, and replies that do not.
CASES = [
    ("50", [r"\boxed{50\%}", r"\boxed{50 \text{ percent}}", "#### 50%"], [r"\boxed{0.5\%}", "10%, 20%, 50%"]),
    ("12.5", [r"\boxed{12.5\,\%}", "It is 12.5%."], [r"\boxed{12\%}"]),
    ("0.5", [r"\boxed{50\%}"], [r"\boxed{5\%}"]),
    (r"50\%", [r"\boxed{50}", "It is 50%.", r"\boxed{\frac{1}{2}}"], [r"\boxed{0.5\%}", r"\boxed{5000\%}"]),
    (r"\frac{100}{3}", [r"\boxed{33\frac{1}{3}\%}"], [r"\boxed{33\%}"]),
    ("5000000", ["It is $5 million.", r"\boxed{5\,000\,000}"], [r"\boxed{5 \text{ thousand}}"]),
    ("5 million", [r"Up 3%, to \boxed{5}", "5,000 thousand"], [r"\boxed{5 \text{ billion}}", r"\boxed{5\%}"]),
    ("25", ["\\boxed{25\uff05}"], []),
    ("May 1", ["May 1", r"\boxed{\text{1st of May}}"], ["June 1", "May 2"]),
    ("5 marbles", [r"\boxed{5 marbles}"], ["March 5"]),
    ("-5", ["It is -$5.", r"It is -\$5.", "#### -€5", "\u2013$5", r"\boxed{-5°C}"], ["It is $5."]),
    ("5", [r"\boxed{£5}", "So $10-$5 = $5", "Total:\n- $5", r"\boxed{\text{5 pears}}"], ["It is -$5."]),
    ("-$1,200", ["It is -1200."], ["It is 1200."]),
    ("1:15", ["It ends at 1:15.", r"\boxed{01{:}15}"], ["2:30", r"\boxed{2:30}", "2:30 or 1:15", "1:15:30"]),
    ("1:15 PM", [r"\boxed{13:15}", "From 12:45 to 1:15 p.m.", "1:15"], [r"\boxed{1:15 \text{ am}}"]),
    ("2", [r"\boxed{2:00 \text{ PM}}", r"\boxed{4:2}"], [r"\boxed{10:05}", "It is 2:30", "#### 2:30"]),
    ("3 pm", [r"\boxed{3}", "At 15:00."], [r"\boxed{4}", "At 3 am.", "At 3:30."]),
    ("1 - 2 ab", [r"\boxed{1-2ab}"], [r"\boxed{2-3ab}"]),
    ("-0.5", ["It is -$.50."], ["It is $.50."]),
    ("2023-05-01", ["On 2023/5/1.", r"\boxed{May 1, 2023}"], ["2023-01-05", r"\boxed{2017}"]),
    ("2017", [], [r"\boxed{2023-05-01}"]),
    ("02/10/2023", ["2/10/2023"], [r"\boxed{01/05/2023}"]),
    ("2001-2002", ["In 2001\u20132002.", "From 2001 to 2002."], ["1995-1996", r"\boxed{-1}"]),
    ("10-20%", [r"\boxed{10-20\%}", "Between 10 and 20."], ["20-30", "Not 10-20. The answer is 15."]),
    ("-1", ["So 5-6 = -1."], [r"\boxed{1995-1996}"]),
    ("18", [r"\boxed{20-2}"], []),
    ("3:4", ["It is 3 to 4.", r"\boxed{6:8}", r"\boxed{\frac{3}{4}}"], [r"\boxed{4:3}", "3:4\n#### 5"]),
    (r"So it is $\boxed{1:2:3}$.", ["#### 2:4:6\nThat took 3 steps."], [r"\boxed{1:3:2}"]),
]


@pytest.mark.parametrize(("answer", "right", "wrong"), CASES, ids=[case[0] for case in CASES])
def test_the_math_reward_compares_times_dates_amounts_and_ratios_by_value(answer, right, wrong):
    expected = dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)
    assert {reply: math_match(reply, answer) for reply in expected} == expected


def test_the_math_grader_and_the_reward_subprocess_import_neither_torch_nor_transformers():
    code = "import sys, padless.rewards.maths, padless.worker.server; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "transformers"} & set(modules.split())
