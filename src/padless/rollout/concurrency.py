"""Plays a rank's episodes together: while some wait for their environment, the others decode."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property
from queue import Empty, SimpleQueue
from typing import Any

from padless.batch import Episode
from padless.engines.background import gather_or_cancel
from padless.engines.interface import Engine, Request, SampleFn
from padless.envs import EnvironmentFailed
from padless.envs.semaphore import Permit
from padless.errors import UserError
from padless.rollout.episode import EnvSpec, EpisodeCoroutine
from padless.rollout.scoring import RewardFailed

POLL_SECONDS = 0.1  # between two looks for a signal, while all episodes wait


def run_episodes(
    plays: dict[str, EpisodeCoroutine], engine: Engine, stop: Callable[[], bool]
) -> list[Episode]:
    """`plays` by the names that errors give them. Once `stop()` is true, it returns no episodes."""
    episodes: dict[str, Episode] = {}
    decoding: dict[Request, str] = {}
    answered: SimpleQueue[tuple[str, Future[Any]]] = SimpleQueue()

    def resume(name: str, result: Any) -> None:
        awaited = _advance(name, plays[name], result)
        if isinstance(awaited, Episode):
            episodes[name] = awaited
        elif isinstance(awaited, Request):
            decoding[awaited] = name
            engine.submit(awaited)
        else:
            awaited.add_done_callback(lambda future: answered.put((name, future)))

    for name in plays:
        resume(name, None)
    while len(episodes) < len(plays):
        if stop():
            return []
        if engine.busy:
            for request in engine.advance():
                resume(decoding.pop(request), request)
        else:
            with suppress(Empty):
                resume(*answered.get(timeout=POLL_SECONDS))
        while not answered.empty():
            resume(*answered.get())
    return [episodes[name] for name in plays]


async def run_episodes_async(
    plays: dict[str, EpisodeCoroutine], groups: list[int], sample: SampleFn
) -> list[Episode]:
    """`groups` has each play's."""

    async def play(name: str, group: int) -> Episode:
        awaited = None
        while not isinstance(awaited := _advance(name, plays[name], awaited), Episode):
            if isinstance(awaited, Request):
                await sample(awaited, group)
            else:
                with suppress(UserError):  # which `_advance` raises, with the episode's name
                    await asyncio.wrap_future(awaited)
        return awaited

    return await gather_or_cancel(*map(play, plays, groups))


def _advance(name: str, play: EpisodeCoroutine, result: Any) -> Any:
    """What the play waits for next, or its episode."""
    try:
        if isinstance(result, Future) and (failure := result.exception()):
            return play.throw(failure)
        return play.send(result.result() if isinstance(result, Future) else result)
    except StopIteration as end:
        return end.value
    except RewardFailed:
        raise
    except UserError as error:  # from the environment, or about a text that it gave
        raise EnvironmentFailed(f"In {name}: {error}") from error


# MERGED: The life of an environment's instances: made when there is room, read by the rewards, and then closed.
# MERGED: At most `env.concurrency` are alive. An episode whose instance no reward reads is a cohort of its own, so the
# MERGED: next starts as soon as it ends. Otherwise a cohort is as many episodes as fit, and they are scored together.

Group = dict[str, EpisodeCoroutine]  # this rank's episodes of one example, by name


def manage_instances(groups: list[tuple[EnvSpec | None, Group]]) -> dict[str, EpisodeCoroutine]:
    """The same plays in the same order, each within the life of its instance."""
    plays = {name: play for _, group in groups for name, play in group.items()}
    agents = {id(agent): agent for agent, _ in groups if agent}
    for agent in agents.values():
        for names in _cohorts(agent, [list(group) for owner, group in groups if owner is agent]):
            cohort = _Cohort(agent, len(names))
            plays |= {name: cohort.play(place, plays[name]) for place, name in enumerate(names)}
    return plays


def _cohorts(agent: EnvSpec, groups: list[list[str]]) -> Iterator[list[str]]:
    """A group stays whole for a reward that takes its instances together, even if it is over the limit."""
    size = agent.environments.cfg.concurrency if agent.score_instances else 1
    cohort: list[str] = []
    for unit in groups if agent.scores_groups else [[name] for group in groups for name in group]:
        if cohort and len(cohort) + len(unit) > size:
            yield cohort
            cohort = []
        cohort += unit
    yield cohort


class _Cohort:
    """Its room is reserved at once: two cohorts that each had a part of theirs would wait for ever."""

    def __init__(self, agent: EnvSpec, size: int) -> None:
        self._agent, self._size = agent, size
        self._episodes: dict[int, Episode] = {}

    def play(self, place: int, play: EpisodeCoroutine) -> EpisodeCoroutine:
        yield self._room
        self._episodes[place] = episode = yield from play
        if len(self._episodes) == self._size:  # the last to end scores and closes them all
            episodes = [self._episodes[number] for number in range(self._size)]
            played = [each.completion for each in episodes if each.completion and each.end != "dropped"]
            if self._agent.score_instances and played:
                yield self._agent.score_instances(played)
            handles = [each.completion.environment for each in episodes if each.completion]
            yield self._agent.environments.release([each for each in handles if each is not None], self._room)
        return episode

    @cached_property
    def _room(self) -> Permit:
        return self._agent.environments.reserve(self._size)
