"""`data=cities`: name the one city that a note mentions among sentences about other things."""

import random

from padless.batch import Kind
from padless.data.rows import Row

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


def cities_rows(kind: Kind, size: int, seed: int) -> tuple[list[Row], list[Row]]:
    """Each row has the columns of every kind."""
    rng = random.Random("held out")
    held_out = [_note(rng, (CITIES, HELD_OUT_CITIES)[n % 2], wordy=n % 4 < 2) for n in range(HELD_OUT_NOTES)]
    taken = {row["prompt"] for row in held_out}
    rng = random.Random(seed)
    train: list[Row] = []
    while len(train) < size:
        row = _note(rng, CITIES, wordy=len(train) % 2 == 0)
        if row["prompt"] not in taken:
            train.append(row)
    return train, held_out


def _note(rng: random.Random, cities: tuple[str, ...], wordy: bool) -> Row:
    city, other = rng.sample(cities, 2)
    sentences = rng.sample(FILLERS, rng.randint(0, MAX_FILLERS))
    mention = rng.choice(MENTIONS).format(person=rng.choice(PEOPLE), city=city)
    sentences.insert(rng.randint(0, len(sentences)), mention)
    # An instruction-tuned model knows the city already, but would rather answer with a sentence.
    sentence = rng.choice(WORDY_REPLIES).format(city=city)
    prompt = f"{' '.join(sentences)}\n\n{QUESTION}"
    return {"prompt": prompt, "answer": city, "chosen": city, "rejected": sentence if wordy else other}
