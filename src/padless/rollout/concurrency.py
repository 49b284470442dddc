"""Runs a rank's episodes concurrently: while some wait for their environment, the others decode.

It also keeps at most `env.concurrency` objects of the user's environment class open at once. Episodes open
and close their environments in batches, called cohorts. If no reward function inspects the environment
objects, each episode is its own cohort, so the next one starts as soon as it ends. Otherwise a cohort is as
many episodes as the limit allows, and the reward functions get their environments together.
"""

import asyncio
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from functools import cached_property, partial
from queue import Empty, SimpleQueue
from typing import Any

from padless.batch import Episode
from padless.engines.background import gather_or_cancel, task_group
from padless.engines.interface import Engine, Request, SampleFn
from padless.envs.environments import EnvironmentFailed, EpisodeFailed
from padless.envs.semaphore import Permit
from padless.errors import UserError
from padless.rollout.episode import BackgroundRequest, EnvSpec, EpisodeCoroutine
from padless.rollout.failures import failed_episode
from padless.rollout.scoring import RewardFailed

POLL_SECONDS = 0.1  # between checks for a stop signal while all episodes wait for their environments

NamedEpisodes = dict[str, EpisodeCoroutine]  # by the name that error messages give an episode


def run_episodes(coroutines: NamedEpisodes, engine: Engine, should_stop: Callable[[], bool]) -> list[Episode]:
    """Run all episodes to their end on a local engine. Return an empty list if `should_stop()` turns true."""
    episodes: dict[str, Episode] = {}
    on_finish: dict[Request, Callable[[], None]] = {}
    answered: SimpleQueue[tuple[str, Future[Any]]] = SimpleQueue()

    def resume(name: str, result: Any) -> None:
        awaited = _resume(name, coroutines[name], result)
        while isinstance(awaited, BackgroundRequest):
            on_finish[awaited.request] = awaited.on_finish
            engine.add_request(awaited.request)
            awaited = _resume(name, coroutines[name], None)
        if isinstance(awaited, Episode):
            episodes[name] = awaited
        elif isinstance(awaited, Request):
            on_finish[awaited] = partial(resume, name, awaited)
            engine.add_request(awaited)
        else:
            awaited.add_done_callback(lambda future: answered.put((name, future)))

    with ExitStack() as stack:
        for name, coroutine in coroutines.items():
            stack.callback(coroutine.close)  # so that an agent's API key dies with an interrupted episode
            resume(name, None)
        while len(episodes) < len(coroutines):
            if should_stop():
                return []
            if engine.has_unfinished_requests:
                for request in engine.step():
                    on_finish.pop(request)()
            else:
                with suppress(Empty):
                    resume(*answered.get(timeout=POLL_SECONDS))
            while not answered.empty():
                resume(*answered.get())
    return [episodes.pop(name) for name in coroutines]  # or `resume`, a reference cycle, would keep them


async def run_episodes_async(
    coroutines: NamedEpisodes, group_ids: list[int], sample: SampleFn
) -> list[Episode]:
    """Run all episodes to their end on a remote engine.

    `group_ids` says which prompt each episode belongs to, so that one prompt's episodes go to one server.
    """

    async def sample_in_background(background: BackgroundRequest, group_id: int) -> None:
        await sample(background.request, group_id)
        background.on_finish()

    async def run(name: str, group_id: int) -> Episode:
        tasks, awaited = [], None
        with closing(coroutines[name]) as coroutine:
            async with task_group() as group:
                while not isinstance(awaited := _resume(name, coroutine, awaited), Episode):
                    if isinstance(awaited, Request):
                        await sample(awaited, group_id)
                    elif isinstance(awaited, BackgroundRequest):
                        tasks.append(group.create_task(sample_in_background(awaited, group_id)))
                        awaited = None
                    else:
                        with suppress(UserError):  # `_resume` raises it, with the episode's name
                            await asyncio.wrap_future(awaited)
                for task in tasks:  # of calls that the agent did not wait for
                    task.cancel()
        return awaited

    return await gather_or_cancel(*map(run, coroutines, group_ids))


def _resume(name: str, coroutine: EpisodeCoroutine, finished: Any) -> Any:
    """Resume an episode's coroutine with the completion or environment result that it was waiting for.

    Return the next thing that it waits for, or its `Episode` once it has ended.
    """
    try:
        if not isinstance(finished, Future):
            return coroutine.send(finished)
        if failure := finished.exception():
            return coroutine.throw(failure)
        return coroutine.send(finished.result())
    except StopIteration as end:
        return end.value
    except RewardFailed:
        raise
    except UserError as error:  # from the environment, or about a text that the environment returned
        raise EnvironmentFailed(f"In {name}: {error}") from error


def manage_instances(groups: list[tuple[EnvSpec | None, NamedEpisodes]]) -> NamedEpisodes:
    """Wrap episodes' coroutines so that at most `env.concurrency` environments are open at once.

    Each episode waits for a free place before it starts, and its environment is closed after it ends.
    `groups` has this rank's episodes for each example. They are returned in the same order.
    """
    coroutines = {name: coroutine for _, group in groups for name, coroutine in group.items()}
    envs = {id(env): env for env, _ in groups if env}
    for env in envs.values():
        names_by_group = [list(group) for group_env, group in groups if group_env is env]
        for names in _split_into_cohorts(env, names_by_group):
            cohort = _Cohort(env, len(names))
            for index, name in enumerate(names):
                coroutines[name] = cohort.run(index, coroutines[name])
    return coroutines


def _split_into_cohorts(env: EnvSpec, groups: list[list[str]]) -> Iterator[list[str]]:
    """Split the episodes into batches whose environments are open together, and yield each batch's names.

    If a reward function needs the environments of all of a prompt's episodes at once, those stay in one
    batch, even if it exceeds `env.concurrency`.
    """
    max_size = env.environments.cfg.concurrency if env.score_instances else 1
    units = groups if env.scores_groups else [[name] for group in groups for name in group]
    cohort: list[str] = []
    for unit in units:
        if cohort and len(cohort) + len(unit) > max_size:
            yield cohort
            cohort = []
        cohort += unit
    yield cohort


class _Cohort:
    """A batch of episodes whose environments stay open until all have ended and been scored.

    Their share of `env.concurrency` is reserved in one call, because two batches that each held a part of
    what they need would deadlock.
    """

    def __init__(self, env: EnvSpec, size: int) -> None:
        self._env, self._size = env, size
        self._episodes: dict[int, Episode] = {}

    def run(self, index: int, coroutine: EpisodeCoroutine) -> EpisodeCoroutine:
        """Run one episode of this batch. The last to end scores them all and closes their environments."""
        yield self._permit
        self._episodes[index] = episode = yield from coroutine
        if len(self._episodes) == self._size:
            members = [self._episodes[number] for number in range(self._size)]
            to_score = [member.completion for member in members if member.completion and not member.is_void]
            if self._env.score_instances and to_score:
                yield self._env.score_instances(to_score)
            yield from self._close(members)
        return episode

    def _close(self, members: list[Episode]) -> Generator[Future[Any], Any, None]:
        """Close the episodes' environments, and free their slots. An episode fails if its `close` does."""
        environments = self._env.environments
        closing = [
            (member, completion, environments.release([completion.environment]))
            for member in members
            if (completion := member.completion) and completion.environment is not None
        ]
        for member, completion, closed in closing:
            try:
                yield closed
            except EpisodeFailed as error:
                if not environments.cfg.max_failed:
                    raise
                if member.end != "failed":  # in place, since the episode's coroutine may have returned it
                    error.messages, error.images = completion.messages, member.images
                    vars(member).update(vars(failed_episode(completion.example, error)))
        yield environments.release([], self._permit)

    @cached_property
    def _permit(self) -> Permit:
        return self._env.environments.reserve(self._size)
