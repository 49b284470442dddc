"""Seeding for user code: a private `random` generator per episode, and otherwise the trainer's RNG state."""

import importlib.machinery
import random
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol


class HasGenerator(Protocol):
    """An episode's state, which holds a private RNG once that episode's code has called `random.seed`."""

    generator: random.Random | None


CURRENT_EPISODE: ContextVar[HasGenerator | None] = ContextVar("episode", default=None)


def install_episode_generators() -> None:
    """Patch the `random` module so that an episode which calls `random.seed` gets a private generator.

    Episodes run concurrently, so with one shared generator their random numbers would depend on timing. An
    episode that never seeds uses the shared generator. Call this before importing a user's file.
    """
    for name in random.__all__:
        function = getattr(random, name)
        if isinstance(getattr(function, "__self__", None), random.Random):
            setattr(random, name, _dispatch_by_episode(name, function))


def _dispatch_by_episode(name: str, shared: Callable[..., Any]) -> Callable[..., Any]:
    """Return a replacement for `random.<name>` that prefers the current episode's generator."""

    def function(*args: Any, **kwargs: Any) -> Any:
        episode = CURRENT_EPISODE.get()
        if episode and name == "seed":
            episode.generator = random.Random()
        if episode and episode.generator:
            return getattr(episode.generator, name)(*args, **kwargs)
        return shared(*args, **kwargs)

    function.__module__, function.__name__, function.__qualname__ = "random", name, name  # for pickle
    return function


class LibrarySetup:
    """Gives `random`, NumPy and torch the trainer's RNG state, and selects the trainer's GPU in torch.

    The worker does not import NumPy or torch itself. This object sits on `sys.meta_path`, and sets up each
    library when user code imports it.
    """

    def __init__(self, gpu: int | None) -> None:
        self._gpu = gpu
        self._rng_states: dict[str, Any] = {}  # by module name
        self._cuda: Any = None

    def select_gpu(self) -> None:
        """Make the trainer's GPU the current device of the calling thread. CUDA keeps one for each thread."""
        if self._cuda:
            self._cuda.set_device(self._gpu)

    def update_rng_states(self, rng_states: dict[str, Any]) -> None:
        """Load the trainer's RNG state into `random`, NumPy and torch, where it changed since the last call.

        An unchanged state is not loaded again, because user code would then repeat the same random numbers.
        """
        changed = [name for name in rng_states if rng_states[name] != self._rng_states.get(name)]
        self._rng_states = rng_states
        for name in changed:
            if name in sys.modules:
                self._restore(name)

    def find_spec(self, name: str, path: Any, *_: Any) -> Any:
        if name not in ("random", "numpy.random", "torch"):
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_set_up(module: Any) -> None:
                execute(module)
                if name == "torch" and self._gpu and self._gpu < module.cuda.device_count():
                    self._cuda = module.cuda
                    self.select_gpu()
                if name in self._rng_states:
                    self._restore(name)

            spec.loader.exec_module = execute_and_set_up
        return spec

    def _restore(self, name: str) -> None:
        module, state = sys.modules[name], self._rng_states[name]
        if name == "torch":
            seed, cpu_state = state
            module.manual_seed(seed)  # this seeds the GPUs' generators too
            module.set_rng_state(module.frombuffer(bytearray(cpu_state), dtype=module.uint8))
        elif name == "random":
            module.setstate(state)
        else:
            module.set_state(state)
