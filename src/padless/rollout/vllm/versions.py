"""The policy's weights at one moment, in a form that a server can load."""

import shutil
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from padless.config import RunConfig
from padless.model.scorers import Policy
from padless.model.streaming import write_adapter, write_weights
from padless.model.weights import Weights
from padless.rollout.vllm.server import Server


@dataclass(frozen=True)
class Version:
    number: int
    logprobs: list[float]  # the trainer's, of the probe
    folder: Path | None = None  # of the whole model. Under an adapter, None if the server's own will do
    adapter: Path | None = None
    send: Callable[[Server], Awaitable[None]] | None = None  # in place of a folder
    is_trial: bool = False  # perturbed, to see that the server follows


class Copies:
    """The folders that servers load. A restarted server is given the latest again, with no collective."""

    def __init__(self, root: Path, run: str, weights: Weights[Policy], cfg: RunConfig) -> None:
        self._root, self._run, self._weights, self._cfg = root, run, weights, cfg
        self._folders: dict[int, Path] = {}
        self.base: Path | None = None  # under the adapters
        self.remove_all()  # which a run that was killed has left

    def write(self, number: int, logprobs: list[float], as_adapter: bool) -> Version:
        """Collective. No path is used twice, as vLLM's prefix cache knows an adapter by its path."""
        folder = self._folders[number] = self._root / f"{self._run}_{number}"
        if as_adapter:
            write_adapter(self._weights, self._cfg.model, self._cfg.lora, folder)
            return Version(number, logprobs, self.base, folder)
        write_weights(self._weights, self._cfg.model, folder)
        return Version(number, logprobs, folder)

    def remove_before(self, number: int) -> None:
        for old in [each for each, folder in self._folders.items() if each < number and folder != self.base]:
            self._remove(self._folders.pop(old))

    def remove_all(self) -> None:
        self._remove(self._root)

    def _remove(self, folder: Path) -> None:
        if self._weights.ranks.is_main:
            shutil.rmtree(folder, ignore_errors=True)
