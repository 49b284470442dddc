"""Episodes between ranks, as five flat arrays."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from padless.batch import End, Episode, Sequence
from padless.parallel.ranks import Ranks

ENDS = get_args(End)
Arrays = tuple[NDArray[Any], ...]


def all_gather_episodes(own: list[Episode], owners: list[int], ranks: Ranks) -> list[Episode]:
    """Collective. All ranks' episodes, in the order of `owners`, which has each one's rank."""
    if ranks.size == 1:
        return own
    shares = [
        unpack_episodes(arrays, rank)
        for rank, arrays in enumerate(zip(*map(ranks.gather_arrays, pack_episodes(own))))
    ]
    shares[ranks.rank] = (replace(episode, rank=ranks.rank) for episode in own)
    return [next(shares[rank]) for rank in owners]


def pack_episodes(episodes: list[Episode]) -> Arrays:
    sequences = [sequence for episode in episodes for sequence in episode.sequences]
    figures = [
        (
            len(each.sequences),
            ENDS.index(each.end),
            each.tool_calls,
            each.tool_errors,
            each.entropy,
            each.seconds,
            len(each.versions),
        )
        for each in episodes
    ]
    bounds = []  # of each sequence: its number of replies, then where each starts and stops
    for sequence in sequences:
        bounds += [len(sequence.spans), *(end for span in sequence.spans for end in (span.start, span.stop))]
    return (
        np.array(figures, np.float64).flatten(),
        np.array(bounds, np.int64),
        np.concatenate([np.zeros(0, np.int32), *(sequence.tokens for sequence in sequences)]),
        np.concatenate([np.zeros(0, np.float32), *(episode.logprobs for episode in episodes)]),
        np.array([version for episode in episodes for version in episode.versions], np.int64),
    )


def unpack_episodes(arrays: Arrays, rank: int) -> Iterator[Episode]:
    """Tokens and log-probs are views of the arrays."""
    figures, bounds, tokens, logprobs, all_versions = arrays
    numbers, versions = iter(bounds.tolist()), iter(all_versions.tolist())
    for count, end, calls, errors, entropy, seconds, versioned in figures.reshape(-1, 7).tolist():
        sequences = []
        for turns in islice(numbers, int(count)):
            replies = tuple(range(next(numbers), next(numbers)) for _ in range(turns))
            sequences.append(Sequence(tokens[: replies[-1].stop], replies[0].start, replies=replies))
            tokens = tokens[replies[-1].stop :]
        sampled = sum(sequence.response_length for sequence in sequences)
        own, logprobs = logprobs[:sampled], logprobs[sampled:]
        fields = tuple(sequences), own, ENDS[int(end)], entropy, int(calls), int(errors), seconds, rank
        yield Episode(*fields, versions=tuple(islice(versions, int(versioned))))
