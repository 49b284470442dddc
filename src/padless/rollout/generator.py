"""Collects a rollout: each rank plays its own episodes, and all get the whole."""

import traceback
from collections import Counter
from dataclasses import dataclass

import torch

from padless.batch import Episode, Example
from padless.config import RolloutConfig
from padless.errors import UserError
from padless.parallel.ranks import Ranks
from padless.rollout.engine import Engine, Load, Vocabulary, key_of
from padless.rollout.exchange import exchange
from padless.rollout.play import Agent, Play, Player
from padless.rollout.rollout import Rollout
from padless.rollout.schedule import play_all


@dataclass
class Generator:
    engine: Engine
    ranks: Ranks
    vocabulary: Vocabulary
    cfg: RolloutConfig
    agent: Agent | None = None
    splits_groups: bool = True  # over ranks that would otherwise be idle

    def generate(
        self,
        examples: list[Example],
        key: tuple[int, ...],
        samples: int | None = None,
        temperature: float | None = None,
    ) -> Rollout:
        """An episode depends on `key`, its example's index and its sample number, and on nothing else."""
        ranks, samples = self.ranks, samples or self.cfg.group_size
        temperature = self.cfg.temperature if temperature is None else temperature
        player = Player(self.vocabulary, self.cfg, temperature, self.agent)
        owners = owners_of(len(examples), samples, ranks.size, self.splits_groups)

        plays: dict[str, Play] = {}
        seen: Counter[int] = Counter()
        for group, example in enumerate(examples):
            if self.agent:
                self.agent.check(example)
            # An example that is given twice goes on counting its samples, or both would draw the same.
            first, seed = seen[example.index], key_of(*key, example.index) % 2**31
            seen[example.index] += samples
            for owner, sample in zip(owners[group * samples :][:samples], range(first, first + samples)):
                if owner == ranks.rank:
                    play = player.play(example, key_of(*key, example.index, sample), seed)
                    plays[f"episode {sample} of example {example.index}"] = play

        longest = max((len(example.sequences[0].tokens) for example in examples), default=0)
        longest = self.agent.max_length if self.agent else longest + self.cfg.max_new_tokens
        load = Load(len(plays), longest, later_turns=bool(self.agent and self.agent.max_turns > 1))
        episodes = exchange(self._play(plays, load), owners, ranks)
        return Rollout([episodes[start : start + samples] for start in range(0, len(episodes), samples)])

    def _play(self, plays: dict[str, Play], load: Load) -> list[Episode]:
        ranks, episodes, failure = self.ranks, list[Episode](), None
        ranks.stop_if_asked()
        try:
            with self.engine.serving(load):
                episodes = play_all(plays, self.engine, ranks.wants_to_stop)
        except (UserError, torch.OutOfMemoryError) as error:
            failure = type(error)(str(error))  # without the traceback, which holds the cache
            failure.add_note("".join(traceback.format_exception(error)))  # for HYDRA_FULL_ERROR=1
        if self.agent and len(episodes) < len(plays):
            self.agent.environments.abandon()
        ranks.stop_if_asked()
        if failures := list(filter(None, ranks.gather(failure))):
            raise failures[0]  # on all ranks, so that they can save the steps before it
        return episodes


def owners_of(groups: int, samples: int, ranks: int, splits_groups: bool) -> list[int]:
    """Each episode's rank. A group shares its prompt's keys and values, so it stays whole where it can."""
    count = groups * samples
    if splits_groups and groups < ranks:
        return [number * min(ranks, count) // count for number in range(count)]
    return [number // samples % ranks for number in range(count)]
