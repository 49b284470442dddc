"""Makes `random.seed(seed)` in an episode hold for that episode, whatever others draw meanwhile."""

import random
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol


class HasGenerator(Protocol):
    generator: random.Random | None


EPISODE: ContextVar[HasGenerator | None] = ContextVar("episode", default=None)  # whose code is running


def give_episodes_generators() -> None:
    """Call it before users' files are imported. An episode that never seeds uses the shared generator."""
    for name in random.__all__:
        if isinstance(getattr(shared := getattr(random, name), "__self__", None), random.Random):
            setattr(random, name, _of_the_episode(name, shared))


def _of_the_episode(name: str, shared: Callable[..., Any]) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        episode = EPISODE.get()
        if episode and name == "seed":
            episode.generator = random.Random()
        return (getattr(episode.generator, name) if episode and episode.generator else shared)(
            *args, **kwargs
        )

    function.__module__, function.__name__, function.__qualname__ = "random", name, name  # for pickle
    return function
