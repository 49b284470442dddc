"""The trainer's random state and GPU, for whichever libraries users' code imports."""

import importlib.machinery
import sys
from typing import Any


class Libraries:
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
