"""MERGED: write this module's docstring."""

import math
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor

from padless.checkpoints.integrity import (
    STATE,
    DamagedCheckpoint,
    SafeReader,
    checksums,
    find_damage,
    parse_state,
    serialize_state,
)
from padless.checkpoints.load import (
    checkpoint_step,
    explain_checkpoint_errors,
    latest_checkpoint,
    list_checkpoints,
    read_state,
    require_intact,
)
from padless.config import CheckpointConfig
from padless.errors import UserError
from padless.learner import Learner
from padless.logging import headline
from padless.model.stored_weights import StateDict
from padless.parallel.ranks import Ranks
from padless.paths import write_atomically
from padless.terminal import warn


@dataclass
class CheckpointManager:
    """All but `latest` are collective."""

    folder: Path
    cfg: CheckpointConfig
    ranks: Ranks
    evaluation: str = ""  # the run's `evaluation_digest`. A figure that was measured otherwise is not ranked
    _whole: set[Path] = field(default_factory=set)  # written or checked by this process
    _damaged: set[Path] = field(default_factory=set)  # of those that might have been the best

    def latest(self) -> Path | None:
        return latest_checkpoint(self.folder)

    def best(self) -> Path | None:
        """The best whole one by `checkpoint.best`."""
        self._whole.clear()  # it may have been written days ago
        best = self._best()
        return best[1] if best else None

    def is_best(self, metrics: dict[str, float]) -> bool:
        if not (self.cfg.best and self.cfg.best in metrics):
            return False
        best, merit = self._best(), self._merit(metrics)
        return self.ranks.gather(merit is not None and (not best or merit > best[0]))[0]

    def best_figures(self) -> dict[str, float] | None:
        """The best one's step and held-out figures."""
        if not (best := self._best()):
            return None
        state: dict[str, Any] = self.ranks.gather(read_state(best[1]) if self.ranks.is_main else {})[0]
        held_out = {key: x for key, x in state["progress"]["metrics"].items() if key.startswith("eval/")}
        return {"step": checkpoint_step(best[1])} | held_out

    def evaluated_otherwise(self) -> dict[int, Path]:
        """By step, the whole ones whose held-out figures do not compare with the run's."""
        found = [
            path
            for path, progress in (self._progress().items() if self.ranks.is_main else ())
            if progress.get("evaluation", "") != self.evaluation
            and any(key.startswith("eval/") for key in progress["metrics"])
        ]
        return {checkpoint_step(path): path for path in self.ranks.gather(found)[0] if self._is_whole(path)}

    def replace_figures(self, path: Path, figures: dict[str, float]) -> dict[str, float]:
        """With those of the run's evaluation. Returns all of the step's metrics."""
        if self.ranks.is_main:
            with explain_checkpoint_errors(f"Cannot write {path}"):
                state, files = parse_state(path)
                progress = state["progress"]
                figures = {
                    k: x for k, x in progress["metrics"].items() if not k.startswith("eval/")
                } | figures
                progress |= {"metrics": figures, "evaluation": self.evaluation}
                write_atomically(path / STATE, serialize_state(state, files))
        return self.ranks.gather(figures)[0]

    def load(self, path: Path, tensors: dict[str, Tensor]) -> None:
        """Into the tensors, however they are sharded now. A damaged checkpoint leaves them as they are."""
        require_intact(path, self.ranks)
        self._whole.add(path)
        with explain_checkpoint_errors(f"Cannot read {path}"):
            dcp.load(tensors, storage_reader=SafeReader(path / "tensors"), no_dist=self.ranks.size == 1)

    def save(
        self,
        step: int,
        state: dict[str, Any],
        tensors: dict[str, Tensor],
        write_files: Callable[[Path], None],
    ) -> None:
        """The checkpoint appears by one rename, and only then are older ones removed."""
        final, partial = self.folder / f"step_{step:06d}", self.folder / ".partial"
        if self.ranks.is_main:
            shutil.rmtree(partial, ignore_errors=True)
        with explain_checkpoint_errors(f"Cannot write {final}; earlier checkpoints are intact"):
            if not self.ranks.gather(final.exists())[0]:
                self._write(partial, final, state, tensors, write_files)
                self._whole.add(final)
            elif self.ranks.is_main:  # the tensors are the same, but the step may have been evaluated since
                write_atomically(final / STATE, serialize_state(state, parse_state(final)[1]))
        self._prune()
        self.ranks.barrier()

    def _write(
        self,
        partial: Path,
        final: Path,
        state: dict[str, Any],
        tensors: dict[str, Tensor],
        write_files: Callable[[Path], None],
    ) -> None:
        if self.ranks.is_main:
            partial.mkdir(parents=True)
        self.ranks.barrier()
        try:
            dcp.save(tensors, checkpoint_id=partial / "tensors", no_dist=self.ranks.size == 1)
            # Each rank reads back the shard that it wrote, which its machine still has in memory.
            shards = self.ranks.gather(checksums(partial, partial.glob(f"tensors/__{self.ranks.rank}_*")))
            if self.ranks.is_main:
                write_files(partial / "model_files")
                rest = [path for path in partial.rglob("*") if path.is_file() and path.suffix != ".distcp"]
                files = {
                    name: each for part in (*shards, checksums(partial, rest)) for name, each in part.items()
                }
                (partial / STATE).write_text(serialize_state(state, files), encoding="utf-8")
                _flush(partial, *partial.rglob("*"))
                partial.rename(final)
                _flush(self.folder)
        finally:
            if self.ranks.is_main:
                shutil.rmtree(partial, ignore_errors=True)

    def _merit(self, metrics: dict[str, float]) -> headline.RankingKey | None:
        """None for a step that has no figure to be ranked by."""
        assert self.cfg.best
        is_missing = math.isnan(metrics.get(self.cfg.best, math.nan))
        return None if is_missing else headline.ranking_key(self.cfg.best, metrics)

    def _best(self) -> tuple[headline.RankingKey, Path] | None:
        if not self.cfg.best:
            return None
        for merit, path in self.ranks.gather(self._ranking() if self.ranks.is_main else [])[0]:
            if self._is_whole(path):
                return merit, path
        return None

    def _is_whole(self, path: Path) -> bool:
        if path not in self._whole and (reason := find_damage(path, self.ranks)):
            self._pass_over(path, reason)
            return False
        self._whole.add(path)
        return True

    def _ranking(self) -> list[tuple[headline.RankingKey, Path]]:
        """The best first, and of equals the earliest."""
        merits = [
            (merit, path)
            for path, progress in self._progress().items()
            if progress.get("evaluation", "") == self.evaluation
            and (merit := self._merit(progress["metrics"]))
        ]
        return sorted(merits, key=lambda pair: pair[0], reverse=True)

    def _progress(self) -> dict[Path, dict[str, Any]]:
        """Of each checkpoint whose `state.json` is intact, the earliest first."""
        found = {}
        for path in sorted(set(list_checkpoints(self.folder)) - self._damaged, key=checkpoint_step):
            try:
                found[path] = parse_state(path)[0]["progress"]
            except (DamagedCheckpoint, UserError) as reason:
                self._pass_over(path, str(reason))
        return found

    def _pass_over(self, path: Path, reason: str) -> None:
        if self.ranks.is_main:
            self._damaged.add(path)
            warn(
                f"{path} is damaged: {reason}. It is left in place, and the best is chosen among the others."
            )

    def _prune(self) -> None:
        if self.cfg.keep is None:
            return
        best = self._best()
        if self.ranks.is_main:
            for path in sorted(set(list_checkpoints(self.folder)) - self._damaged, key=checkpoint_step)[
                : -self.cfg.keep
            ]:
                if not best or path != best[1]:
                    shutil.rmtree(path.rename(self.folder / ".partial"))  # never half of one under its name


def _flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def checkpoint_tensors(trained: dict[str, Learner]) -> StateDict:
    """The live tensors, so that loading into them restores the models and their optimizers."""
    state = {
        f"{name}/{key}": tensor
        for name, learner in trained.items()
        if learner.optimizer
        for key, tensor in learner.optimizer.state().items()
    }
    return state | {
        f"policy/weight/{key}": each for key, each in persistent_buffers(trained["policy"]).items()
    }


def persistent_buffers(learner: Learner) -> StateDict:
    module = learner.weights.module
    stored = module.state_dict().keys()
    return {name: buffer for name, buffer in module.named_buffers() if name in stored}
