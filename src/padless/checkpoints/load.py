"""Finds a run's checkpoints, and reads their state and tensors."""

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
from padless.checkpoints.migrate import upgrade_state
from padless.errors import UserError, first_line
from padless.parallel.ranks import Ranks
from padless.paths import quote_override


def list_checkpoints(folder: Path) -> list[Path]:
    """Return the `step_N` folders inside a run's `checkpoints/` folder, in step order."""
    paths = [path for path in folder.glob("step_*") if path.name.removeprefix("step_").isdecimal()]
    return sorted(paths, key=checkpoint_step)


def checkpoint_step(path: Path) -> int:
    return int(path.name.removeprefix("step_"))


def checkpoints_by_step(folder: Path) -> dict[int, Path]:
    return {checkpoint_step(path): path for path in list_checkpoints(folder)}


def latest_checkpoint(folder: Path) -> Path | None:
    return max(list_checkpoints(folder), key=checkpoint_step, default=None)


def read_state(path: Path) -> dict[str, Any]:
    """Return a checkpoint's `state.json`, upgraded to the current format. No other file is verified."""
    try:
        state, _ = parse_state(path)
    except DamagedCheckpoint as reason:
        raise _damage_error(path, str(reason), None) from None
    return upgrade_state(state, path)


def read_tensors(path: Path, prefix: str = "", verify: bool = True) -> dict[str, Tensor]:
    """Return the checkpoint's tensors whose names start with `prefix`, unsharded and on the CPU.

    With `verify`, the checksums of all the checkpoint's files are compared first.
    """
    if verify:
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


def require_intact(path: Path, ranks: Ranks | None = None) -> None:
    """Verify every file of a checkpoint, or raise a `UserError`. Collective if `ranks` is given."""
    if reason := find_damage(path, ranks):
        raise _damage_error(path, reason, ranks)


def _damage_error(path: Path, reason: str, ranks: Ranks | None) -> UserError:
    """Build the error for a damaged checkpoint. It suggests an intact one, preferring the nearest earlier."""
    saved = list_checkpoints(path.parent)
    if path not in saved and not any((path / name).exists() for name in (STATE, "tensors")):
        return UserError(f"{path} is not a checkpoint: it has no {STATE}.")
    index = saved.index(path) if path in saved else len(saved)
    candidates = [*reversed(saved[:index]), *saved[index + 1 :]]
    if ranks:
        candidates = ranks.gather(candidates)[0]
    intact = next((other for other in candidates if not find_damage(other, ranks)), None)
    if not intact:
        return UserError(f"{path} is damaged: {reason}. There is no intact checkpoint beside it.")
    return UserError(
        f"{path} is damaged: {reason}.\n{intact.name} is intact. Export that one, or start a new run from "
        "it, with this in place of checkpoint.resume and any hydra.run.dir:\n"
        f"{shlex.quote(f'checkpoint.branch={quote_override(intact)}')}"
    )


@contextmanager
def explain_checkpoint_errors(context: str) -> Iterator[None]:
    """Turn I/O and torch.distributed.checkpoint errors into a `UserError` that opens with `context`."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except dcp.CheckpointException as error:
            cause: BaseException = next(iter(error.failures.values()))[0]
            raise UserError(f"{context}: {first_line(cause.__context__ or cause)}") from None
        except (OSError, DamagedCheckpoint) as error:
            raise UserError(f"{context}: {error}") from error
