"""Sharded, atomic checkpoints: `checkpoints/step_N/{state.json, tensors/, model_files/}`."""

import shlex
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from padless.checkpoints.integrity import (
    STATE,
    DamagedCheckpoint,
    SafeReader,
    find_damage,
    parse_state,
    read_index,
)
from padless.errors import UserError, first_line
from padless.parallel.ranks import Ranks
from padless.paths import quote_override


def latest_checkpoint(folder: Path) -> Path | None:
    return max(list_checkpoints(folder), key=checkpoint_step, default=None)


def checkpoints_by_step(folder: Path) -> dict[int, Path]:
    return {checkpoint_step(path): path for path in list_checkpoints(folder)}


def require_intact(path: Path, ranks: Ranks | None = None) -> None:
    """Reads every file once. Collective, if given the ranks."""
    if reason := find_damage(path, ranks):
        raise _refusal(path, reason, ranks)


def read_state(path: Path) -> dict[str, Any]:
    """Checks `state.json` alone."""
    try:
        return parse_state(path)[0]
    except DamagedCheckpoint as reason:
        raise _refusal(path, str(reason), None) from None


def read_tensors(path: Path, prefix: str = "", checked: bool = False) -> dict[str, Tensor]:
    """Those whose names start with `prefix`, unsharded and on the CPU. Checks all of the checkpoint first."""
    if not checked:
        require_intact(path)
    with explain_checkpoint_errors(f"Cannot read {path}"):
        stored: dict[str, Any] = read_index(path / "tensors").state_dict_metadata
        tensors = {
            name: torch.empty(entry.size, dtype=entry.properties.dtype)
            for name, entry in stored.items()
            if name.startswith(prefix)
        }
        dcp.load(tensors, storage_reader=SafeReader(path / "tensors"), no_dist=True)
    return tensors


def _refusal(path: Path, reason: str, ranks: Ranks | None) -> UserError:
    """Offers the latest whole checkpoint before this one, or else the first after it."""
    saved = sorted(list_checkpoints(path.parent), key=checkpoint_step)
    if path not in saved and not any((path / part).exists() for part in (STATE, "tensors")):
        return UserError(f"{path} is not a checkpoint: it has no {STATE}.")
    place = saved.index(path) if path in saved else len(saved)
    others = [*reversed(saved[:place]), *saved[place + 1 :]]
    if ranks:
        others = ranks.gather(others)[0]
    whole = next((other for other in others if not find_damage(other, ranks)), None)
    if not whole:
        return UserError(f"{path} is damaged: {reason}. There is no intact checkpoint beside it.")
    return UserError(
        f"{path} is damaged: {reason}.\n{whole.name} is intact. Export that one, or start a new run from it, "
        "with this in place of checkpoint.resume and any hydra.run.dir:\n"
        f"{shlex.quote(f'checkpoint.branch={quote_override(whole)}')}"
    )


def list_checkpoints(folder: Path) -> list[Path]:
    return [path for path in folder.glob("step_*") if path.name.removeprefix("step_").isdecimal()]


def checkpoint_step(path: Path) -> int:
    return int(path.name.removeprefix("step_"))


@contextmanager
def explain_checkpoint_errors(what: str) -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except dcp.CheckpointException as error:
            cause: BaseException = next(iter(error.failures.values()))[0]
            raise UserError(f"{what}: {first_line(cause.__context__ or cause)}") from None
        except (OSError, DamagedCheckpoint) as error:
            raise UserError(f"{what}: {error}") from error
