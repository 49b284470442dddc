"""Collects a rollout: each rank plays its own episodes, and all get the whole."""

import traceback
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from padless.batch import Episode, Example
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
from padless.errors import UserError
from padless.parallel.ranks import Ranks
from padless.rollout.concurrency import manage_instances, run_episodes, run_episodes_async
from padless.rollout.episode import EnvSpec, EpisodeCoroutine, Player
from padless.rollout.exchange import all_gather_episodes
from padless.rollout.rollout import Rollout


@dataclass
class RolloutGenerator:
    engine: Engine | RemoteEngine
    ranks: Ranks
    vocabulary: Detokenizer
    cfg: RolloutConfig
    agent: EnvSpec | None = None
    splits_groups: bool = True  # over ranks that would otherwise be idle
    agents: dict[str, EnvSpec | None] = field(default_factory=dict)  # by source, in place of `agent`
    truncation: SamplingFilter = NO_FILTER  # in evaluation only: training scores the whole distribution
    # Samples drawn so far, by key and example. Given this, a further call goes on counting, so draws anew.
    drawn: Counter[tuple[int | str, ...]] | None = None
    _groups_started: int = field(default=0, init=False)  # so that servers take turns, however few a step has

    def generate(
        self,
        examples: list[Example],
        key: tuple[int, ...],
        samples: int | None = None,
        temperature: float | None = None,
    ) -> Rollout:
        """An episode depends on `key`, its example's source and index and its sample number alone."""
        return self.start(examples, key, samples, temperature)()

    def start(
        self,
        examples: list[Example],
        key: tuple[int, ...],
        samples: int | None = None,
        temperature: float | None = None,
    ) -> Callable[[], Rollout]:
        """Returns what waits for the rollout. Only a remote engine plays before that is called."""
        ranks, samples = self.ranks, samples or self.cfg.group_size
        temperature = self.cfg.temperature if temperature is None else temperature
        owners = assign_ranks(len(examples), samples, ranks.size, self.splits_groups)

        own_groups: list[tuple[EnvSpec | None, dict[str, EpisodeCoroutine]]] = []
        drawn = Counter[tuple[int | str, ...]]() if self.drawn is None else self.drawn
        for group, example in enumerate(examples):
            if agent := self._agent_of(example):
                agent.check(example)
            player = Player(self.vocabulary, self.cfg, temperature, agent, self.truncation)
            which = (example.source, example.index) if example.source else (example.index,)
            where = f" in {example.source}" * bool(example.source)
            # An example that is given twice goes on counting its samples, or both would draw the same.
            first, seed = drawn[*key, *which], derive_seed(*key, *which) % 2**31
            drawn[*key, *which] += samples
            own_groups.append((agent, {}))
            for owner, sample in zip(owners[group * samples :][:samples], range(first, first + samples)):
                if owner == ranks.rank:
                    play = player.play(example, derive_seed(*key, *which, sample), seed)
                    own_groups[-1][1][f"episode {sample} of example {example.index}{where}"] = play
        plays = manage_instances(own_groups)

        if isinstance(engine := self.engine, RemoteEngine):
            first, self._groups_started = self._groups_started, self._groups_started + len(examples)
            groups = [first + number // samples for number, owner in enumerate(owners) if owner == ranks.rank]
            own = partial(_wait, engine, engine.start(partial(run_episodes_async, plays, groups)))
        else:
            own = partial(self._play, engine, plays, self._load(examples, len(plays)))

        def collect() -> Rollout:
            episodes = all_gather_episodes(own(), owners, ranks)
            return Rollout(
                [
                    [
                        replace(each, source=example.source, index=example.index)
                        for each in episodes[start : start + samples]
                    ]
                    for example, start in zip(examples, range(0, len(episodes), samples))
                ]
            )

        return collect

    def _agent_of(self, example: Example) -> EnvSpec | None:
        return self.agents.get(example.source, self.agent)

    def _load(self, examples: list[Example], episodes: int) -> Workload:
        agents = list(map(self._agent_of, examples))
        lengths = (
            agent.max_length if agent else len(example.sequences[0].tokens) + self.cfg.max_new_tokens
            for example, agent in zip(examples, agents)
        )
        return Workload(
            episodes, max(lengths, default=0), any(agent and agent.max_turns > 1 for agent in agents)
        )

    def _play(self, engine: Engine, plays: dict[str, EpisodeCoroutine], load: Workload) -> list[Episode]:
        ranks, episodes, failure = self.ranks, list[Episode](), None
        ranks.stop_if_asked()
        try:
            with engine.serving(load):
                episodes = run_episodes(plays, engine, ranks.wants_to_stop)
        except (UserError, torch.OutOfMemoryError) as error:
            failure = type(error)(str(error))  # without the traceback, which holds the cache
            failure.add_note("".join(traceback.format_exception(error)))  # for HYDRA_FULL_ERROR=1
        if len(episodes) < len(plays):
            for agent in filter(None, (self.agent, *self.agents.values())):
                agent.environments.abandon()
        ranks.stop_if_asked()
        if failures := list(filter(None, ranks.gather(failure))):
            raise failures[0]  # on all ranks, so that they can save the steps before it
        return episodes


def _wait(engine: RemoteEngine, playing: Future[list[Episode]]) -> list[Episode]:
    return [
        replace(each, versions=tuple(map(engine.step_of, each.versions))) for each in engine.wait(playing)
    ]


def assign_ranks(groups: int, samples: int, ranks: int, splits_groups: bool) -> list[int]:
    """Each episode's rank. A group shares its prompt's keys and values, so it stays whole where it can."""
    count = groups * samples
    if splits_groups and groups < ranks:
        return [number * min(ranks, count) // count for number in range(count)]
    return [number // samples % ranks for number in range(count)]
