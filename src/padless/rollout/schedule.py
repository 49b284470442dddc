"""Plays a rank's episodes together: while some wait for their environment, the others decode."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from padless.batch import Episode
from padless.envs import EnvironmentFailed
from padless.errors import UserError
from padless.rollout.background import together
from padless.rollout.engine import Engine, Request, Sample
from padless.rollout.play import Play
from padless.rollout.scoring import RewardFailed

POLL_SECONDS = 0.1  # between two looks for a signal, while all episodes wait


def play_all(plays: dict[str, Play], engine: Engine, stop: Callable[[], bool]) -> list[Episode]:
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


async def play_remotely(plays: dict[str, Play], groups: list[int], sample: Sample) -> list[Episode]:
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

    return await together(*map(play, plays, groups))


def _advance(name: str, play: Play, result: Any) -> Any:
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
