"""Sharded, atomic checkpoints: `checkpoints/step_N/{state.json, tensors/, model_files/}`."""

import json
import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from padless.config import CheckpointConfig
from padless.errors import UserError
from padless.ranks import Ranks
from padless.run.folder import write_atomically

FORMAT = 1


@dataclass
class Checkpoints:
    folder: Path
    cfg: CheckpointConfig
    ranks: Ranks

    def latest(self) -> Path | None:
        return latest_in(self.folder)

    def load(self, path: Path, tensors: dict[str, Tensor]) -> None:
        """Into the tensors, however they are sharded now."""
        with _explained(f"Cannot read {path}"):
            dcp.load(tensors, checkpoint_id=path / "tensors", no_dist=self.ranks.size == 1)

    def save(
        self,
        step: int,
        state: dict[str, Any],
        tensors: dict[str, Tensor],
        write_files: Callable[[Path], None],
    ) -> None:
        """The checkpoint appears by one rename, and only then are older ones removed."""
        final, partial = self.folder / f"step_{step:06d}", self.folder / ".partial"
        text = json.dumps({"format": FORMAT} | state)
        if self.ranks.is_main:
            shutil.rmtree(partial, ignore_errors=True)
        if self.ranks.gather(final.exists())[0]:
            if self.ranks.is_main:  # the tensors are the same, but the step may have been evaluated since
                write_atomically(final / "state.json", text)
                self._prune()
            return
        if self.ranks.is_main:
            partial.mkdir(parents=True)
        self.ranks.barrier()
        try:
            with _explained(f"Cannot write {final}; earlier checkpoints are whole"):
                dcp.save(tensors, checkpoint_id=partial / "tensors", no_dist=self.ranks.size == 1)
            if self.ranks.is_main:
                write_files(partial / "model_files")
                (partial / "state.json").write_text(text, encoding="utf-8")
                _flush(partial, *partial.rglob("*"))
                partial.rename(final)
                _flush(self.folder)
                self._prune()
        finally:
            if self.ranks.is_main:
                shutil.rmtree(partial, ignore_errors=True)
        self.ranks.barrier()

    def best(self) -> Path | None:
        """By `checkpoint.best`. Collective."""
        best = self._best() if self.cfg.best and self.ranks.is_main else None
        return self.ranks.gather(best[1] if best else None)[0]

    def is_best(self, metrics: dict[str, float]) -> bool:
        if not (self.cfg.best and self.cfg.best in metrics):
            return False
        best = self._best() if self.ranks.is_main else None
        return self.ranks.gather(best is None or self._merit(metrics) > best[0])[0]

    def _merit(self, metrics: dict[str, float]) -> float:
        assert self.cfg.best
        return -metrics[self.cfg.best] if "loss" in self.cfg.best else metrics[self.cfg.best]

    def _best(self) -> tuple[float, Path] | None:
        logged = {
            path: read_state(path)["progress"]["metrics"]
            for path in sorted(_saved(self.folder), key=_step_of)
        }
        merits = [
            (self._merit(metrics), path) for path, metrics in logged.items() if self.cfg.best in metrics
        ]
        return max(merits, key=lambda pair: pair[0], default=None)

    def _prune(self) -> None:
        if self.cfg.keep is None:
            return
        best = self._best() if self.cfg.best else None
        for path in sorted(_saved(self.folder), key=_step_of)[: -self.cfg.keep]:
            if not best or path != best[1]:
                shutil.rmtree(path.rename(self.folder / ".partial"))  # never half a checkpoint under its name


def latest_in(folder: Path) -> Path | None:
    return max(_saved(folder), key=_step_of, default=None)


def read_state(path: Path) -> dict[str, Any]:
    try:
        state = json.loads((path / "state.json").read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is not a checkpoint: it has no readable state.json.") from error
    if state["format"] > FORMAT:
        raise UserError(f"{path} is in format {state['format']}, which needs a newer padless.")
    return state


def read_tensors(path: Path, prefix: str = "") -> dict[str, Tensor]:
    """Those whose names start with `prefix`, whole and on the CPU."""
    with _explained(f"Cannot read {path}"):
        stored: dict[str, Any] = dcp.FileSystemReader(path / "tensors").read_metadata().state_dict_metadata
        tensors = {
            name: torch.empty(entry.size, dtype=entry.properties.dtype)
            for name, entry in stored.items()
            if name.startswith(prefix)
        }
        dcp.load(tensors, checkpoint_id=path / "tensors", no_dist=True)
    return tensors


def _saved(folder: Path) -> list[Path]:
    return [path for path in folder.glob("step_*") if path.name.removeprefix("step_").isdecimal()]


def _step_of(path: Path) -> int:
    return int(path.name.removeprefix("step_"))


def _flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


@contextmanager
def _explained(what: str) -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except dcp.CheckpointException as error:
            cause: BaseException = next(iter(error.failures.values()))[0]
            raise UserError(f"{what}: {cause.__context__ or cause}") from None
        except OSError as error:
            raise UserError(f"{what}: {error}") from error
