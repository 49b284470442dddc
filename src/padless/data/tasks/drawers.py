"""`data=drawers`: the games that `envs/tasks/drawers.py` plays."""

import random

from padless.batch import Kind
from padless.data.rows import Row
from padless.data.tasks.cities import CITIES, HELD_OUT_CITIES, MENTIONS, PEOPLE
from padless.errors import UserError

HELD_OUT_GAMES = 32
DRAWERS = 3
COLOURS = ("red", "blue", "green", "yellow", "black", "white")
PAPERS = ("note", "letter", "ticket", "postcard", "diary", "receipt")


def drawers_rows(kind: Kind, size: int, seed: int) -> tuple[list[Row], list[Row]]:
    if kind != "prompts":
        raise UserError("data=drawers has no replies to learn from. Play it with grpo.py env=drawers.")
    rng = random.Random("held out")
    held_out = [_game(rng, (CITIES, HELD_OUT_CITIES)[n % 2]) for n in range(HELD_OUT_GAMES)]
    taken = set(map(_placing, held_out))
    rng = random.Random(seed)
    train: list[Row] = []
    while len(train) < size:
        if _placing(row := _game(rng, CITIES)) not in taken:
            train.append(row)
    return train, held_out


def _game(rng: random.Random, cities: tuple[str, ...]) -> Row:
    drawers = {}
    for colour, paper, city in zip(*(rng.sample(each, DRAWERS) for each in (COLOURS, PAPERS, cities))):
        text = rng.choice(MENTIONS).format(person=rng.choice(PEOPLE), city=city)
        drawers[colour] = {"paper": paper, "text": text, "city": city}
    places = " ".join(f"The {held['paper']} is in the {colour} drawer." for colour, held in drawers.items())
    wanted = rng.choice(list(drawers.values()))
    prompt = f"{places}\n\nWhere is the {wanted['paper']}? Answer in one short sentence."
    return {"prompt": prompt, "answer": wanted["city"], "drawers": drawers}


def _placing(row: Row) -> frozenset[tuple[str, str]]:
    """What is in which drawer. A game that says the same in another order is the same game."""
    return frozenset((colour, held["paper"]) for colour, held in row["drawers"].items())
