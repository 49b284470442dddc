"""Generates a batch of episodes: each rank runs its share, and every rank receives all the episodes."""

import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, get_args

import numpy as np
import torch
from numpy.typing import NDArray

from padless.batch import End, Episode, Example, Sequence
from padless.config import RolloutConfig
from padless.engines.interface import (
    NO_FILTER,
    Detokenizer,
    Engine,
    RemoteEngine,
    SamplingFilter,
    Workload,
    derive_seed,
)
from padless.envs.environments import EpisodeFailed
from padless.errors import UserError
from padless.images.identity import has_images, image_keys
from padless.images.store import ImageStore
from padless.parallel.ranks import Ranks
from padless.rollout.concurrency import manage_instances, run_episodes, run_episodes_async
from padless.rollout.episode import EnvSpec, EpisodeCoroutine, SamplingSettings, run_episode
from padless.rollout.failures import failed_episode
from padless.rollout.image_exchange import exchange_images
from padless.rollout.rollout import Rollout

ENDS = get_args(End)
CALLS_AT_ONCE = 4  # for each episode of an agent, that the local engine plans for. More of them queue.
Arrays = tuple[NDArray[Any], ...]


@dataclass
class RolloutGenerator:
    """Samples a group of episodes for each example. Recipes use it as `run.generator`."""

    engine: Engine | RemoteEngine
    ranks: Ranks
    detokenizer: Detokenizer
    cfg: RolloutConfig
    # Each dataset's environment, or None, by the dataset's name. A name that is missing uses the entry "".
    env_specs: Mapping[str, EnvSpec | None] = field(default_factory=dict)
    splits_groups: bool = True  # whether a group may be spread over ranks that would otherwise be idle
    sampling_filter: SamplingFilter = NO_FILTER  # for evaluation only: training scores the full distribution
    # How many samples each (seed, example) has had, so that a repeated call gives new samples.
    sample_counts: Counter[tuple[int | str, ...]] | None = None
    on_episode_end: Callable[[], None] = lambda: None  # for a progress bar; it may run on another thread
    # For the local engine: all ranks call it with the keys of the images in their own prompts.
    prepare_images: Callable[[list[int]], None] = lambda _: None
    # Prompts are numbered across calls, so that the round-robin over vLLM servers stays even in small steps.
    _groups_started: int = field(default=0, init=False)

    def generate(
        self,
        examples: list[Example],
        key: tuple[int, ...],
        samples: int | None = None,
        temperature: float | None = None,
    ) -> Rollout:
        """Sample a group of episodes for each example. All ranks must call it.

        `samples` defaults to `rollout.group_size`, and `temperature` to `rollout.temperature`. `key` is the
        random seed, usually `step.key`. An episode's randomness depends only on that seed, its example's
        dataset and index, and its sample number, and not on batching or the number of ranks.
        """
        return self.start(examples, key, samples, temperature)()

    def start(
        self,
        examples: list[Example],
        key: tuple[int, ...],
        samples: int | None = None,
        temperature: float | None = None,
    ) -> Callable[[], Rollout]:
        """Start a batch of episodes as `generate` does, and return a function that waits for the batch.

        vLLM begins to sample at once. The local engine samples only when the function is called. All ranks
        must call both.
        """
        group_size = samples or self.cfg.group_size
        if temperature is None:
            temperature = self.cfg.temperature
        settings = SamplingSettings(self.detokenizer, self.cfg, temperature, self.sampling_filter)
        episode_ranks = assign_ranks(len(examples), group_size, self.ranks.size, self.splits_groups)
        coroutines = self._build_coroutines(examples, key, group_size, episode_ranks, settings)

        if isinstance(self.engine, RemoteEngine):
            group_ids = [
                self._groups_started + number // group_size
                for number, rank in enumerate(episode_ranks)
                if rank == self.ranks.rank
            ]
            self._groups_started += len(examples)
            future = self.engine.start(partial(run_episodes_async, coroutines, group_ids))
            local_episodes = partial(_wait_for_episodes, self.engine, future)
        else:
            workload = self._workload(examples, len(coroutines))
            local_episodes = partial(self._run_locally, self.engine, coroutines, workload)

        def collect() -> Rollout:
            prompts = [example.sequences[0].tokens for example in examples]
            if not isinstance(self.engine, RemoteEngine) and any(map(has_images, prompts)):
                own = {n // group_size for n, rank in enumerate(episode_ranks) if rank == self.ranks.rank}
                self.prepare_images([key for number in sorted(own) for key in image_keys(prompts[number])])
            gathered = all_gather_episodes(local_episodes(), episode_ranks, self.ranks)
            if self.ranks.size > 1 and any(episode.images for episode in gathered):
                exchange_images(gathered, self._image_store, self.ranks)
            episodes = iter(gathered)
            groups = [
                [replace(e, example=x, source=x.source, index=x.index) for e in islice(episodes, group_size)]
                for x in examples
            ]
            return Rollout(groups)

        return collect

    def _build_coroutines(
        self,
        examples: list[Example],
        key: tuple[int, ...],
        group_size: int,
        episode_ranks: list[int],
        settings: SamplingSettings,
    ) -> dict[str, EpisodeCoroutine]:
        """Return a coroutine for each of this rank's episodes, by a name like "episode 0 of example 7"."""
        counts = Counter[tuple[int | str, ...]]() if self.sample_counts is None else self.sample_counts
        groups = []
        for number, example in enumerate(examples):
            env = self._env_spec(example)
            if env:
                env.check_example(example)
            group_key: tuple[int | str, ...]
            if example.source:
                group_key = (*key, example.source, example.index)
                name = f"example {example.index} in {example.source}"
            else:
                group_key, name = (*key, example.index), f"example {example.index}"
            # If an example appears twice, its sample numbers continue, so that its two groups differ.
            first_sample = counts[group_key]
            counts[group_key] += group_size
            env_seed = derive_seed(*group_key) % 2**31
            group_ranks = episode_ranks[number * group_size : (number + 1) * group_size]
            run = (env and env.run_agent) or run_episode
            group = {
                f"episode {sample} of {name}": self._run_to_end(
                    run(example, env, settings, derive_seed(*group_key, sample), env_seed), example
                )
                for sample, rank in enumerate(group_ranks, first_sample)
                if rank == self.ranks.rank
            }
            groups.append((env, group))
        return manage_instances(groups)

    def _run_to_end(self, coroutine: EpisodeCoroutine, example: Example) -> EpisodeCoroutine:
        """Run an episode, and report its end. If it fails, `env.max_failed=0` stops the run at once."""
        try:
            episode = yield from coroutine
        except EpisodeFailed as error:
            env = self._env_spec(example)
            if not (env and env.environments.cfg.max_failed):
                raise
            # The traceback is in a reference cycle, and would keep this frame's episode and its images.
            episode = failed_episode(example, error.with_traceback(None))
        self.on_episode_end()
        return episode

    @property
    def _image_store(self) -> ImageStore:
        """The store of the images that environments and agents return, which all datasets share."""
        return next(filter(None, self.env_specs.values())).transcripts.chat.images.store

    def _env_spec(self, example: Example) -> EnvSpec | None:
        return self.env_specs.get(example.source, self.env_specs.get(""))

    def _workload(self, examples: list[Example], num_episodes: int) -> Workload:
        envs = list(map(self._env_spec, examples))
        lengths = [
            env.max_length if env else len(example.sequences[0].tokens) + self.cfg.max_new_tokens
            for example, env in zip(examples, envs)
        ]
        multi_turn = any(env and env.max_turns > 1 for env in envs)
        if any(env and env.run_agent for env in envs):
            num_episodes *= CALLS_AT_ONCE
        return Workload(num_episodes, max(lengths, default=0), multi_turn)

    def _run_locally(
        self, engine: Engine, coroutines: dict[str, EpisodeCoroutine], workload: Workload
    ) -> list[Episode]:
        """Run this rank's episodes on the local engine. All ranks must call it.

        An error on one rank is raised on all of them, so that they can save a checkpoint together.
        """
        ranks, episodes, failure = self.ranks, list[Episode](), None
        ranks.stop_if_asked()
        try:
            with engine.session(workload):
                episodes = run_episodes(coroutines, engine, ranks.wants_to_stop)
        except (UserError, torch.OutOfMemoryError) as error:
            failure = type(error)(str(error))  # without the traceback, whose frames hold the KV cache
            failure.add_note("".join(traceback.format_exception(error)))  # for HYDRA_FULL_ERROR=1
        if len(episodes) < len(coroutines):
            for env in filter(None, self.env_specs.values()):
                env.environments.abandon()
        ranks.stop_if_asked()
        if failures := list(filter(None, ranks.gather(failure))):
            raise failures[0]
        return episodes


def _wait_for_episodes(engine: RemoteEngine, future: Future[list[Episode]]) -> list[Episode]:
    """Wait for a remote engine's episodes, and record the training step of the weights that sampled them."""
    return [
        replace(episode, versions=tuple(map(engine.version_to_step, episode.versions)))
        for episode in engine.wait(future)
    ]


def assign_ranks(num_groups: int, group_size: int, world_size: int, splits_groups: bool) -> list[int]:
    """Return the rank that runs each episode.

    The episodes of one prompt share its KV cache, so they stay on one rank unless that would leave other
    ranks idle.
    """
    num_episodes = num_groups * group_size
    if splits_groups and num_groups < world_size:
        return [number * min(world_size, num_episodes) // num_episodes for number in range(num_episodes)]
    return [number // group_size % world_size for number in range(num_episodes)]


def all_gather_episodes(local: list[Episode], episode_ranks: list[int], ranks: Ranks) -> list[Episode]:
    """Gather all ranks' episodes in the batch's order. Episode i ran on `episode_ranks[i]`.

    All ranks must call it.
    """
    if ranks.size == 1:
        return local
    gathered = zip(*map(ranks.gather_arrays, pack_episodes(local)))
    by_rank = [unpack_episodes(arrays, rank) for rank, arrays in enumerate(gathered)]
    # Use this rank's original episodes, since the gathered copies lack their `completion` field.
    by_rank[ranks.rank] = (replace(episode, rank=ranks.rank) for episode in local)
    return [next(by_rank[rank]) for rank in episode_ranks]


def pack_episodes(episodes: list[Episode]) -> Arrays:
    """Flatten episodes into a few NumPy arrays, to send them to other ranks. See `unpack_episodes`."""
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
            len(episode.turn_rewards),
            episode.forfeits,
            len(episode.images),
        )
        for episode in episodes
    ]
    bounds = []  # for each sequence: its number of replies, then where each reply starts and stops
    for sequence in sequences:
        bounds += [len(sequence.spans), *(end for span in sequence.spans for end in (span.start, span.stop))]
    return (
        np.array(scalars, np.float64).flatten(),
        np.array(bounds, np.int64),
        np.concatenate([np.zeros(0, np.int64), *(sequence.tokens for sequence in sequences)]),
        np.concatenate([np.zeros(0, np.float32), *(episode.logprobs for episode in episodes)]),
        np.array(
            [number for episode in episodes for number in (*episode.versions, *episode.images)], np.int64
        ),
        np.array([reward for episode in episodes for reward in episode.turn_rewards], np.float64),
    )


def unpack_episodes(arrays: Arrays, rank: int) -> Iterator[Episode]:
    """Yield the episodes that `pack_episodes` flattened. Their tokens and log-probs are views of `arrays`.

    Their `images` have only keys, until `exchange_images` fills them in.
    """
    scalars, all_bounds, tokens, logprobs, all_numbers, all_rewards = arrays
    bounds, numbers, rewards = (iter(array.tolist()) for array in (all_bounds, all_numbers, all_rewards))
    for *row, num_images in scalars.reshape(-1, 10).tolist():
        num_sequences, end, calls, errors, entropy, seconds, num_versions, num_rewards, forfeits = row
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
            versions=tuple(islice(numbers, int(num_versions))),
            turn_rewards=tuple(islice(rewards, int(num_rewards))),
            forfeits=bool(forfeits),
            images=dict.fromkeys(islice(numbers, int(num_images))),
        )
        logprobs = logprobs[num_sampled:]
