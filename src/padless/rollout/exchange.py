"""Exchanges episodes between ranks as five flat arrays, which is faster than pickling them."""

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


def all_gather_episodes(local: list[Episode], episode_ranks: list[int], ranks: Ranks) -> list[Episode]:
    """Collective. Return all ranks' episodes in the order of `episode_ranks`, which has each one's rank."""
    if ranks.size == 1:
        return local
    gathered = zip(*map(ranks.gather_arrays, pack_episodes(local)))
    by_rank = [unpack_episodes(arrays, rank) for rank, arrays in enumerate(gathered)]
    # This rank keeps its own objects, since `completion` is not sent.
    by_rank[ranks.rank] = (replace(episode, rank=ranks.rank) for episode in local)
    return [next(by_rank[rank]) for rank in episode_ranks]


def pack_episodes(episodes: list[Episode]) -> Arrays:
    """Flatten episodes into arrays of their scalar fields, reply bounds, tokens, log-probs and versions."""
    sequences = [sequence for episode in episodes for sequence in episode.sequences]
    scalars = [
        (
            len(episode.sequences),
            ENDS.index(episode.end),
            episode.tool_calls,
            episode.tool_errors,
            episode.entropy,
            episode.seconds,
            len(episode.versions),
        )
        for episode in episodes
    ]
    bounds = []  # for each sequence: its number of replies, then where each reply starts and stops
    for sequence in sequences:
        bounds += [len(sequence.spans), *(end for span in sequence.spans for end in (span.start, span.stop))]
    return (
        np.array(scalars, np.float64).flatten(),
        np.array(bounds, np.int64),
        np.concatenate([np.zeros(0, np.int32), *(sequence.tokens for sequence in sequences)]),
        np.concatenate([np.zeros(0, np.float32), *(episode.logprobs for episode in episodes)]),
        np.array([version for episode in episodes for version in episode.versions], np.int64),
    )


def unpack_episodes(arrays: Arrays, rank: int) -> Iterator[Episode]:
    """Yield the episodes that `pack_episodes` flattened. Their tokens and log-probs are views of `arrays`."""
    scalars, all_bounds, tokens, logprobs, all_versions = arrays
    bounds, versions = iter(all_bounds.tolist()), iter(all_versions.tolist())
    for num_sequences, end, calls, errors, entropy, seconds, num_versions in scalars.reshape(-1, 7).tolist():
        sequences = []
        for num_replies in islice(bounds, int(num_sequences)):
            replies = tuple(range(next(bounds), next(bounds)) for _ in range(num_replies))
            sequences.append(Sequence(tokens[: replies[-1].stop], replies[0].start, replies=replies))
            tokens = tokens[replies[-1].stop :]
        num_sampled = sum(sequence.response_length for sequence in sequences)
        yield Episode(
            sequences=tuple(sequences),
            logprobs=logprobs[:num_sampled],
            end=ENDS[int(end)],
            entropy=entropy,
            tool_calls=int(calls),
            tool_errors=int(errors),
            seconds=seconds,
            rank=rank,
            versions=tuple(islice(versions, int(num_versions))),
        )
        logprobs = logprobs[num_sampled:]
