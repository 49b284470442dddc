"""Keeping held-out rows apart from training rows. Rows are equal if the model sees the same tokens."""

import hashlib
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from padless.data.store import Examples
from padless.errors import UserError


def hold_out(examples: Examples, fraction: float) -> tuple[Examples, Examples]:
    """The same rows for every seed, so that runs compare. Both parts keep the file's order."""
    digests = _digests(examples)
    distinct = digests[np.sort(np.unique(digests, return_index=True)[1])]
    count = max(1, round(fraction * len(distinct)))
    if count >= len(distinct):
        raise UserError(
            f"data.eval_fraction={fraction} leaves none of {len(distinct)} distinct rows to train on."
        )
    taken = np.isin(digests, distinct[np.random.default_rng(0).permutation(len(distinct))[:count]])
    held_out = examples.select(np.flatnonzero(taken))
    held_out.dropped_lengths = held_out.dropped_lengths[:0]
    return examples.select(np.flatnonzero(~taken)), held_out


def overlap(train: list[Examples], held_out: Examples) -> int:
    """How many held-out rows are also trained on."""
    return int(np.isin(_digests(held_out), np.concatenate(list(map(_digests, train)))).sum())


def _digests(examples: Examples) -> NDArray[np.uint64]:
    """Straight from the arrays: building a million examples would take far longer."""
    arrays = examples._arrays
    tokens, bounds = arrays["tokens"].data, arrays["token_offsets"][arrays["sequence_offsets"]].tolist()
    digests = (hashlib.blake2b(tokens[start:end], digest_size=8).digest() for start, end in pairwise(bounds))
    return np.frombuffer(b"".join(digests), np.uint64)[examples._stored]
