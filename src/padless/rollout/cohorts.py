"""The life of an environment's instances: made when there is room, read by the rewards, and then closed.

At most `env.concurrency` are alive. An episode whose instance no reward reads is a cohort of its own, so the
next starts as soon as it ends. Otherwise a cohort is as many episodes as fit, and they are scored together.
"""

from collections.abc import Iterator
from functools import cached_property

from padless.batch import Episode
from padless.envs.semaphore import Permit
from padless.rollout.play import Agent, Play

Group = dict[str, Play]  # this rank's episodes of one example, by name


def in_cohorts(groups: list[tuple[Agent | None, Group]]) -> dict[str, Play]:
    """The same plays in the same order, each within the life of its instance."""
    plays = {name: play for _, group in groups for name, play in group.items()}
    agents = {id(agent): agent for agent, _ in groups if agent}
    for agent in agents.values():
        for names in _cohorts(agent, [list(group) for owner, group in groups if owner is agent]):
            cohort = _Cohort(agent, len(names))
            plays |= {name: cohort.play(place, plays[name]) for place, name in enumerate(names)}
    return plays


def _cohorts(agent: Agent, groups: list[list[str]]) -> Iterator[list[str]]:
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

    def __init__(self, agent: Agent, size: int) -> None:
        self._agent, self._size = agent, size
        self._episodes: dict[int, Episode] = {}

    def play(self, place: int, play: Play) -> Play:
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
