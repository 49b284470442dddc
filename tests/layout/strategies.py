"""Hypothesis strategies for batches with many shared prefixes."""

import numpy as np
from hypothesis import strategies as st

from padless.batch import Batch, Sequence
from padless.images.identity import image_token_ids
from tests.building import episode, sequence


@st.composite
def batches(draw):
    """Draw batches from only two token ids, so that common prefixes of every length turn up."""
    tokens, paired = st.integers(0, 1), draw(st.booleans())
    groups = []
    for prompt in draw(st.lists(st.lists(tokens, min_size=1, max_size=10), min_size=1, max_size=5)):
        counts = {"min_size": 2, "max_size": 2} if paired else {"min_size": 1, "max_size": 4}
        responses = draw(st.lists(st.lists(tokens, min_size=1, max_size=8), **counts))
        masks = [
            draw(st.none() | st.lists(st.booleans(), min_size=len(r), max_size=len(r))) for r in responses
        ]
        groups.append([sequence(prompt, response, mask) for response, mask in zip(responses, masks)])
    return Batch.of(groups, paired)


@st.composite
def trunks(draw):
    """Draw batches whose rows follow one text, and branch off or end at any position."""
    text = st.lists(st.integers(0, 1), max_size=4)
    rows = draw(st.lists(st.tuples(st.integers(2, 40), text), min_size=2, max_size=16))
    sequences = [sequence([2], [*range(3, length + 2), *own]) for length, own in rows[len(rows) % 2 :]]
    return Batch.of([sequences[i : i + 2] for i in range(0, len(sequences), 2)], draw(st.booleans()))


@st.composite
def with_images(draw):
    """Draw batches whose rows mix text with a few images. A row may be cut short, even inside an image."""
    pieces = [[2], [3, 4, 5], *([6, *image_token_ids(key, size)] for key, size in enumerate((1, 4, 9, 9)))]
    prompt = st.lists(st.sampled_from(pieces), max_size=4).map(
        lambda row: [x for piece in row for x in piece]
    )
    start, groups = draw(prompt), []
    for rest in draw(st.lists(prompt, min_size=1, max_size=4)):
        rows = [np.array([1, reply, *start, *rest, 7, end]) for reply, end in ((8, 8), (8, 9))]
        rows[1] = rows[1][: draw(st.integers(2, 80))]
        groups.append([Sequence(row, 1, replies=(range(1, 2),)) for row in rows])
    return Batch.of(groups, draw(st.booleans()))


@st.composite
def episodes(draw):
    """Draw batches of episodes in which a turn sees any prefix of the last reply, and an observation."""
    text = st.lists(st.integers(0, 1), min_size=1, max_size=6)

    def turns(prompt):
        for reply in draw(st.lists(text, min_size=1, max_size=4)):
            yield prompt, reply
            prompt = prompt + reply[: draw(st.integers(0, len(reply)))] + draw(text)

    prompts = draw(st.lists(text, min_size=1, max_size=3))
    return Batch.of(
        [episode(*turns(2 * prompt)) for _ in range(draw(st.integers(1, 3)))] for prompt in prompts
    )


@st.composite
def forests(draw):
    """Draw batches of agents' episodes, whose calls each follow one of a few texts for any length."""
    own = st.lists(st.integers(0, 1), min_size=1, max_size=3)
    calls = st.lists(st.tuples(st.integers(1, 3), st.integers(4, 16), own), min_size=1, max_size=4)
    return Batch.of(
        [episode(*(([2] * 4 + [10 * text] * length, reply) for text, length, reply in row))]
        for row in draw(st.lists(calls, min_size=3, max_size=10))
    )
