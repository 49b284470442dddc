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
from padless.errors import UserError
from padless.parallel.ranks import Ranks
from padless.rollout.cohorts import in_cohorts
from padless.rollout.engine import UNTRUNCATED, Engine, Load, RemoteEngine, Truncation, Vocabulary, key_of
from padless.rollout.exchange import exchange
from padless.rollout.play import Agent, Play, Player
from padless.rollout.rollout import Rollout
from padless.rollout.schedule import play_all, play_remotely


@dataclass
class Generator:
    engine: Engine | RemoteEngine
    ranks: Ranks
    vocabulary: Vocabulary
    cfg: RolloutConfig
    agent: Agent | None = None
    splits_groups: bool = True  # over ranks that would otherwise be idle
    agents: dict[str, Agent | None] = field(default_factory=dict)  # by source, in place of `agent`
    truncation: Truncation = UNTRUNCATED  # in evaluation only: training scores the whole distribution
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
        owners = owners_of(len(examples), samples, ranks.size, self.splits_groups)

        own_groups: list[tuple[Agent | None, dict[str, Play]]] = []
        drawn = Counter[tuple[int | str, ...]]() if self.drawn is None else self.drawn
        for group, example in enumerate(examples):
            if agent := self._agent_of(example):
                agent.check(example)
            player = Player(self.vocabulary, self.cfg, temperature, agent, self.truncation)
            which = (example.source, example.index) if example.source else (example.index,)
            where = f" in {example.source}" * bool(example.source)
            # An example that is given twice goes on counting its samples, or both would draw the same.
            first, seed = drawn[*key, *which], key_of(*key, *which) % 2**31
            drawn[*key, *which] += samples
            own_groups.append((agent, {}))
            for owner, sample in zip(owners[group * samples :][:samples], range(first, first + samples)):
                if owner == ranks.rank:
                    play = player.play(example, key_of(*key, *which, sample), seed)
                    own_groups[-1][1][f"episode {sample} of example {example.index}{where}"] = play
        plays = in_cohorts(own_groups)

        if isinstance(engine := self.engine, RemoteEngine):
            first, self._groups_started = self._groups_started, self._groups_started + len(examples)
            groups = [first + number // samples for number, owner in enumerate(owners) if owner == ranks.rank]
            own = partial(_wait, engine, engine.start(partial(play_remotely, plays, groups)))
        else:
            own = partial(self._play, engine, plays, self._load(examples, len(plays)))

        def collect() -> Rollout:
            episodes = exchange(own(), owners, ranks)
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

    def _agent_of(self, example: Example) -> Agent | None:
        return self.agents.get(example.source, self.agent)

    def _load(self, examples: list[Example], episodes: int) -> Load:
        agents = list(map(self._agent_of, examples))
        lengths = (
            agent.max_length if agent else len(example.sequences[0].tokens) + self.cfg.max_new_tokens
            for example, agent in zip(examples, agents)
        )
        return Load(episodes, max(lengths, default=0), any(agent and agent.max_turns > 1 for agent in agents))

    def _play(self, engine: Engine, plays: dict[str, Play], load: Load) -> list[Episode]:
        ranks, episodes, failure = self.ranks, list[Episode](), None
        ranks.stop_if_asked()
        try:
            with engine.serving(load):
                episodes = play_all(plays, engine, ranks.wants_to_stop)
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


def owners_of(groups: int, samples: int, ranks: int, splits_groups: bool) -> list[int]:
    """Each episode's rank. A group shares its prompt's keys and values, so it stays whole where it can."""
    count = groups * samples
    if splits_groups and groups < ranks:
        return [number * min(ranks, count) // count for number in range(count)]
    return [number // samples % ranks for number in range(count)]
