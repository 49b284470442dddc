"""Synthetic rows for the built-in toy datasets: `data=cities`, `drawers`, `calculator` and `shapes`.

The held-out rows are the same for every seed, so that runs can be compared, and never occur in training.
"""

import hashlib
import json
import operator
import random
from collections.abc import Callable
from typing import Any, TypeVar

from padless.batch import Kind
from padless.data.rows import FractionCallback, NumberedRows, Row, RowSource
from padless.data.shapes import choose_shapes, draw_picture
from padless.errors import UserError

T = TypeVar("T")

HELD_OUT_NOTES = 32
MAX_FILLERS = 12
QUESTION = "Which city does this note mention? Answer with one word."
CITIES = (
    *("Paris", "London", "Berlin", "Madrid", "Rome", "Vienna", "Dublin", "Oslo", "Athens", "Cairo"),
    *("Tokyo", "Seoul", "Sydney", "Toronto", "Boston", "Chicago", "Lima", "Delhi", "Moscow", "Prague"),
)
HELD_OUT_CITIES = ("Lisbon", "Warsaw", "Nairobi", "Denver", "Bangkok", "Helsinki", "Munich", "Seattle")
PEOPLE = ("Anna", "Ben", "Carla", "David", "Emma", "Felix", "Grace", "Hugo", "Irene", "Jack", "Karen", "Leo")
MENTIONS = (
    "{person} lives in {city}.",
    "{person} moved to {city} last year.",
    "{person} is flying to {city} next week.",
    "{person} sent a postcard from {city}.",
)
FILLERS = (
    "The kettle needs a new lid.",
    "It rained for most of the morning.",
    "The meeting was moved to the afternoon.",
    "Someone left a scarf on the chair.",
    "The printer is out of paper again.",
    "We should buy more apples.",
    "The dog slept under the table.",
    "Dinner will be a little late.",
    "The blue folder is on the top shelf.",
    "Nobody has watered the plants.",
    "The bus was almost empty.",
    "A parcel arrived just before noon.",
    "The stairs were painted last month.",
    "There is fresh bread in the kitchen.",
    "The clock in the hall runs slow.",
    "Please close the window at night.",
)
WORDY_REPLIES = (
    "The note mentions {city}.",
    "The city in this note is {city}.",
    "It mentions the city of {city}.",
)


def generate_cities(kind: Kind, size: int, seed: int) -> tuple[list[Row], list[Row]]:
    """Return (train, held-out) rows of a toy task: name the one city that a short note mentions.

    Each row has `answer`, `chosen` and `rejected` columns, so it works for SFT, DPO and RL alike.
    """
    rng = random.Random("held out")
    held_out = [
        _make_note(rng, (CITIES, HELD_OUT_CITIES)[n % 2], wordy=n % 4 < 2) for n in range(HELD_OUT_NOTES)
    ]
    rng, get_prompt = random.Random(seed), operator.itemgetter("prompt")
    return _draw_unseen(lambda n: _make_note(rng, CITIES, n % 2 == 0), size, held_out, get_prompt), held_out


def _make_note(rng: random.Random, cities: tuple[str, ...], wordy: bool) -> Row:
    city, other = rng.sample(cities, 2)
    sentences = rng.sample(FILLERS, rng.randint(0, MAX_FILLERS))
    mention = rng.choice(MENTIONS).format(person=rng.choice(PEOPLE), city=city)
    sentences.insert(rng.randint(0, len(sentences)), mention)
    # A wordy rejected reply gives an instruction-tuned model, which already finds the city, something to
    # learn.
    sentence = rng.choice(WORDY_REPLIES).format(city=city)
    prompt = f"{' '.join(sentences)}\n\n{QUESTION}"
    return {"prompt": prompt, "answer": city, "chosen": city, "rejected": sentence if wordy else other}


HELD_OUT_GAMES = 32
DRAWERS = 3
COLOURS = ("red", "blue", "green", "yellow", "black", "white")
PAPERS = ("note", "letter", "ticket", "postcard", "diary", "receipt")


def generate_drawers(kind: Kind, size: int, seed: int) -> tuple[list[Row], list[Row]]:
    """Return (train, held-out) rows of a two-turn toy game, for `env=drawers`.

    The model names the drawer that holds a given paper, is shown the paper, and names the city that it
    mentions.
    """
    if kind != "prompts":
        raise UserError(
            "data=drawers has only prompts, and no replies to learn from. Use it with grpo.py env=drawers."
        )
    rng = random.Random("held out")
    held_out = [_make_game(rng, (CITIES, HELD_OUT_CITIES)[n % 2]) for n in range(HELD_OUT_GAMES)]
    rng = random.Random(seed)
    return _draw_unseen(lambda _: _make_game(rng, CITIES), size, held_out, _get_placement), held_out


def _make_game(rng: random.Random, cities: tuple[str, ...]) -> Row:
    drawers = {}
    for colour, paper, city in zip(*(rng.sample(pool, DRAWERS) for pool in (COLOURS, PAPERS, cities))):
        text = rng.choice(MENTIONS).format(person=rng.choice(PEOPLE), city=city)
        drawers[colour] = {"paper": paper, "text": text, "city": city}
    locations = " ".join(f"The {drawers[colour]['paper']} is in the {colour} drawer." for colour in drawers)
    wanted = rng.choice(list(drawers.values()))
    prompt = f"{locations}\n\nWhere is the {wanted['paper']}? Answer in one short sentence."
    return {"prompt": prompt, "answer": wanted["city"], "drawers": drawers}


def _get_placement(row: Row) -> frozenset[tuple[str, str]]:
    """Return a toy game's set of (drawer colour, paper in it), which identifies duplicate games."""
    return frozenset((colour, drawer["paper"]) for colour, drawer in row["drawers"].items())


HELD_OUT_QUESTIONS = 48
UNAIDED_EVERY = 4  # every fourth SFT row has no tool, or the model could not answer at all without one
# The schema that `env=calculator` derives from its function. A test checks that the two are equal.
CALCULATOR_TOOL = {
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

_Problem = tuple[int, str, int]


def generate_calculator(kind: Kind, size: int, seed: int) -> tuple[list[Row], list[Row]]:
    """Return (train, held-out) arithmetic word problems that a small model needs a calculator tool for.

    Each operation has three wordings. SFT rows use only the first, so that the other two are new in RL.
    """
    if kind in ("pairs", "labelled"):
        raise UserError(
            "data=calculator has no preference pairs. Use it with sft.py or grpo.py env=calculator."
        )
    rng = random.Random("held out")
    held_out = [_draw_problem(rng, sign) for sign in [*OPERATIONS] * (HELD_OUT_QUESTIONS // len(OPERATIONS))]

    def make_rows(problems: list[_Problem], rng: random.Random) -> list[Row]:
        if kind == "prompts":
            return [_make_word_problem(rng, *problem) for problem in problems]
        return [
            _make_worked_dialogue(rng, *problem, aided=n % UNAIDED_EVERY > 0)
            for n, problem in enumerate(problems, 1)
        ]

    train_rng = random.Random(f"{kind} {seed}")
    # Compared as sets, two problems are the same whatever the order of their operands.
    train = _draw_unseen(lambda _: _draw_problem(train_rng), size, held_out, frozenset)
    return make_rows(train, train_rng), make_rows(held_out, rng)


def _draw_problem(rng: random.Random, sign: str = "") -> _Problem:
    sign = sign or rng.choice([*OPERATIONS])
    if sign in "+-":
        smaller, larger = sorted(rng.sample(range(1000, 10_000), 2))
        return larger, sign, smaller
    a, b = rng.randrange(101, 1000), rng.randrange(12, 100)
    return (a if sign == "*" else a * b), sign, b


def _make_word_problem(rng: random.Random, a: int, sign: str, b: int) -> Row:
    prompt = rng.choice(STORIES[sign]).format(a=a, b=b, things=rng.choice(THINGS))
    return {"prompt": prompt, "answer": str(OPERATIONS[sign](a, b))}


def _make_worked_dialogue(rng: random.Random, a: int, sign: str, b: int, aided: bool) -> Row:
    expression, result = f"{a} {sign} {b}", str(OPERATIONS[sign](a, b))
    question = {"role": "user", "content": STORIES[sign][0].format(a=a, b=b, things=rng.choice(THINGS))}
    reply = {"role": "assistant", "content": f"It is {result}."}
    if not aided:
        return {"messages": [question, reply]}
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": expression}}}
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    returned = {"role": "tool", "name": "calculator", "content": result}
    return {"messages": [question, calling, returned, reply], "tools": [CALCULATOR_TOOL]}


HELD_OUT_PICTURES = 48
PICTURE_QUESTION = "What color is the smallest shape? Answer with one word."


def generate_shapes(kind: Kind, size: int, seed: int) -> tuple[list[Row], list[Row]]:
    """Return (train, held-out) rows of a toy task: name the colour of the smallest of four shapes.

    Every row has the same text, so only its image tells the answer.
    """
    rng = random.Random("held out")
    held_out = [_make_picture(rng) for _ in range(HELD_OUT_PICTURES)]
    rng = random.Random(seed)
    return _draw_unseen(lambda _: _make_picture(rng), size, held_out, operator.itemgetter("image")), held_out


def _make_picture(rng: random.Random) -> Row:
    shapes = choose_shapes(rng)
    right, wrong = (shape.colour.capitalize() for shape in shapes[:2])
    image = draw_picture(shapes)
    return {"image": image, "prompt": PICTURE_QUESTION, "answer": right, "chosen": right, "rejected": wrong}


_TASKS = {
    "cities": generate_cities,
    "drawers": generate_drawers,
    "calculator": generate_calculator,
    "shapes": generate_shapes,
}


def open_task(name: str, kind: Kind, size: int, seed: int) -> tuple[RowSource, RowSource]:
    """Generate `size` training rows and the fixed held-out rows of the built-in toy dataset `name`."""
    train, held_out = _TASKS[name](kind, size, seed)
    return _wrap_rows(name, train), _wrap_rows(f"held-out {name}", held_out)


def _draw_unseen(draw: Callable[[int], T], size: int, held_out: list[T], key: Callable[[T], Any]) -> list[T]:
    """Generate `size` items with `draw(index)`, retrying any whose `key(item)` equals a held-out item's."""
    taken = set(map(key, held_out))
    items: list[T] = []
    while len(items) < size:
        item = draw(len(items))
        if key(item) not in taken:
            items.append(item)
    return items


def _wrap_rows(name: str, rows: list[Row]) -> RowSource:
    def read(on_progress: FractionCallback) -> NumberedRows:
        for number, row in enumerate(rows, 1):
            on_progress(number / len(rows))
            yield number, row

    return RowSource(
        name, hashlib.sha256(json.dumps(rows, default=bytes.hex).encode()).hexdigest(), read, "row"
    )
