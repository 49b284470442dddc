"""`data=calculator`: arithmetic that a small model gets wrong unless it calls `envs/tasks/calculator.py`.

SFT shows the call on each operation's first story alone, which leaves RL the others to learn.
"""

import operator
import random

from padless.batch import Kind
from padless.data.rows import Row
from padless.errors import UserError

HELD_OUT_QUESTIONS = 48
UNAIDED_EVERY = 4  # SFT rows with no tool, or the model could not answer at all without one
# As an environment describes the function. A test holds them equal.
TOOL = {
    "type": "function",
    "function": {
        "name": "calculator",
        "description": "Does arithmetic.",
        "parameters": {
            "type": "object",
            "properties": {"expression": {"type": "string", "description": "numbers and + - * /"}},
            "required": ["expression"],
        },
        "return": {"type": "string"},
    },
}
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
STORIES = {
    "+": (
        "A shop has {a} {things} and buys {b} more. How many does it have now?",
        "A shop sold {a} {things} in May and {b} in June. How many did it sell?",
        "Anna lost {a} {things} and Ben lost {b}. How many did they lose in all?",
    ),
    "-": (
        "A shop has {a} {things} and sells {b}. How many are left?",
        "Anna has {a} {things} and Ben has {b}. How many more does Anna have?",
        "Of {a} {things}, {b} are broken. How many are whole?",
    ),
    "*": (
        "There are {a} boxes with {b} {things} in each. How many {things} is that?",
        "A shop sells {a} {things} a day. How many does it sell in {b} days?",
        "Anna sells {a} {things} for {b} cents each. How many cents does she get?",
    ),
    "/": (
        "{a} {things} are divided among {b} people. How many does each get?",
        "{a} {things} are split into {b} equal piles. How many are in one pile?",
        "Ben puts {a} {things} into {b} equal rows. How long is a row?",
    ),
}
THINGS = ("apples", "nails", "coins", "books", "stamps", "eggs")

Sum = tuple[int, str, int]


def calculator_rows(kind: Kind, size: int, seed: int) -> tuple[list[Row], list[Row]]:
    if kind in ("pairs", "labelled"):
        raise UserError("data=calculator has no pairs. Use it with sft.py, or with grpo.py env=calculator.")
    rng = random.Random("held out")
    held_out = [_sum(rng, sign) for sign in [*OPERATIONS] * (HELD_OUT_QUESTIONS // len(OPERATIONS))]
    taken = {frozenset(each) for each in held_out}  # in either order

    def rows(sums: list[Sum], rng: random.Random) -> list[Row]:
        if kind == "prompts":
            return [_word_problem(rng, *each) for each in sums]
        return [_dialogue(rng, *each, aided=n % UNAIDED_EVERY > 0) for n, each in enumerate(sums, 1)]

    own = random.Random(f"{kind} {seed}")
    train: list[Sum] = []
    while len(train) < size:
        if frozenset(each := _sum(own, own.choice([*OPERATIONS]))) not in taken:
            train.append(each)
    return rows(train, own), rows(held_out, rng)


def _sum(rng: random.Random, sign: str) -> Sum:
    if sign in "+-":
        smaller, larger = sorted(rng.sample(range(1000, 10_000), 2))
        return larger, sign, smaller
    a, b = rng.randrange(101, 1000), rng.randrange(12, 100)
    return (a if sign == "*" else a * b), sign, b


def _word_problem(rng: random.Random, a: int, sign: str, b: int) -> Row:
    prompt = rng.choice(STORIES[sign]).format(a=a, b=b, things=rng.choice(THINGS))
    return {"prompt": prompt, "answer": str(OPERATIONS[sign](a, b))}


def _dialogue(rng: random.Random, a: int, sign: str, b: int, aided: bool) -> Row:
    expression, result = f"{a} {sign} {b}", str(OPERATIONS[sign](a, b))
    question = {"role": "user", "content": STORIES[sign][0].format(a=a, b=b, things=rng.choice(THINGS))}
    reply = {"role": "assistant", "content": f"It is {result}."}
    if not aided:
        return {"messages": [question, reply]}
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": expression}}}
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    returned = {"role": "tool", "name": "calculator", "content": result}
    return {"messages": [question, calling, returned, reply], "tools": [TOOL]}
