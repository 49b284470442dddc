"""Makes `random.seed(seed)` in an episode hold for that episode, whatever others draw meanwhile."""

import importlib.machinery
import random
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol


class HasGenerator(Protocol):
    generator: random.Random | None


CURRENT_EPISODE: ContextVar[HasGenerator | None] = ContextVar(
    "episode", default=None
)  # whose code is running


def install_episode_generators() -> None:
    """Call it before users' files are imported. An episode that never seeds uses the shared generator."""
    for name in random.__all__:
        if isinstance(getattr(shared := getattr(random, name), "__self__", None), random.Random):
            setattr(random, name, _of_the_episode(name, shared))


def _of_the_episode(name: str, shared: Callable[..., Any]) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        episode = CURRENT_EPISODE.get()
        if episode and name == "seed":
            episode.generator = random.Random()
        return (getattr(episode.generator, name) if episode and episode.generator else shared)(
            *args, **kwargs
        )

    function.__module__, function.__name__, function.__qualname__ = "random", name, name  # for pickle
    return function


# MERGED: The trainer's random state and GPU, for whichever libraries users' code imports.


class LibrarySetup:
    """Gives random, NumPy and torch the trainer's random state, and torch its GPU, once they are imported."""

    def __init__(self, gpu: int | None) -> None:
        self.gpu = gpu
        self.states: dict[str, Any] = {}
        self._cuda: Any = None

    def use_gpu(self) -> None:
        """Each thread has a current GPU of its own."""
        if self._cuda:
            self._cuda.set_device(self.gpu)

    def follow(self, states: dict[str, Any]) -> None:
        # Until the trainer is seeded again, the draws here go on from where they are.
        changed = [name for name in states if states[name] != self.states.get(name)]
        self.states = states
        for name in changed:
            if name in sys.modules:
                self._restore(name)

    def find_spec(self, name: str, path: Any, *_: Any) -> Any:
        if name not in ("random", "numpy.random", "torch"):
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_restore(module: Any) -> None:
                execute(module)
                if name == "torch" and self.gpu and self.gpu < module.cuda.device_count():
                    self._cuda = module.cuda
                    self.use_gpu()
                if name in self.states:
                    self._restore(name)

            spec.loader.exec_module = execute_and_restore
        return spec

    def _restore(self, name: str) -> None:
        module, state = sys.modules[name], self.states[name]
        if name == "torch":
            module.manual_seed(state[0])  # for the GPUs' generators
            module.set_rng_state(module.frombuffer(bytearray(state[1]), dtype=module.uint8))
        else:
            (module.setstate if name == "random" else module.set_state)(state)
