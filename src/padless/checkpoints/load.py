"""Finds a run's checkpoints, verifies them against their checksums, and reads their state and tensors.

Reading a checkpoint runs none of its code. torch.distributed.checkpoint stores its index of tensors as a
pickle, so the index is read here with an allow-list of classes.
"""

import io
import json
import pickle
import shlex
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint import FileSystemReader, filesystem, metadata
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex

from padless.checkpoints.migrate import infer_optimizer_records, upgrade_state
from padless.errors import UserError, first_line
from padless.parallel.ranks import Ranks
from padless.paths import quote_override

FORMAT = 1
STATE, INDEX = "state.json", "tensors/.metadata"

Checksums = dict[str, dict[str, int]]  # by a file's path within the checkpoint


class DamagedCheckpoint(Exception):
    """A checkpoint's file is missing or corrupt. The message names the file and the problem."""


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


def read_optimizer_records(path: Path) -> dict[str, Any]:
    """Return the `Optimizer.record()` of each trained model in an intact checkpoint, by the model's name."""
    state = read_state(path)
    return state.get("optimizers") or infer_optimizer_records(state, path)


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
    """Verify every file of a checkpoint, and raise a `UserError` if one is damaged.

    If `ranks` is given, all ranks must call this.
    """
    if reason := find_damage(path, ranks):
        raise _damage_error(path, reason, ranks)


def _damage_error(path: Path, reason: str, ranks: Ranks | None) -> UserError:
    """Build the error for a damaged checkpoint, which suggests an intact one of the same run."""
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
            while cause.__context__:  # torch.save raises further errors as it tries to close its file
                cause = cause.__context__
            raise UserError(f"{context}: {first_line(cause)}") from None
        except (OSError, DamagedCheckpoint) as error:
            raise UserError(f"{context}: {error}") from error


def checksums(checkpoint: Path, files: Iterable[Path]) -> Checksums:
    """Return the size and CRC-32 of each file, by its path within the checkpoint."""
    return {
        file.relative_to(checkpoint).as_posix(): {"bytes": file.stat().st_size, "crc32": _crc32(file)}
        for file in files
    }


def serialize_state(state: dict[str, Any], files: Checksums | None) -> str:
    """Return the text of `state.json`.

    The text includes its own checksum and those of the checkpoint's other `files`. So `state.json` can be
    replaced atomically, with no second file to update.
    """
    stored = {"format": FORMAT} | state | {"files": files}
    return json.dumps(stored | {"crc32": zlib.crc32(json.dumps(stored).encode())})


def parse_state(checkpoint: Path) -> tuple[dict[str, Any], Checksums | None]:
    """Read and verify `state.json`. Return the state as stored, and the other files' checksums.

    The checksums are None for a checkpoint of the first release, which wrote none.
    """
    with report_as_damage(STATE):
        state = json.loads((checkpoint / STATE).read_bytes())
        is_newer = state["format"] > FORMAT
        needs_upgrade = f"is in format {state['format']}, which needs a newer padless"
        has_checksums = "files" in state or "crc32" in state
        crc = state.pop("crc32", None)
        if has_checksums and crc != zlib.crc32(json.dumps(state).encode()):
            alternative = f", or {needs_upgrade}" if is_newer else ""
            raise DamagedCheckpoint(f"{STATE} does not match its checksum{alternative}")
        if is_newer:
            raise UserError(f"{checkpoint} {needs_upgrade}.")
        if not (has_checksums or (state.keys() >= {"recipe", "config"} and "metrics" in state["progress"])):
            raise DamagedCheckpoint(f"{STATE} lacks the run's recipe, config or metrics")
        files = state.pop("files", None)
        return state, files


def find_damage(checkpoint: Path, ranks: Ranks | None = None) -> str | None:
    """Verify every file of a checkpoint, and return what is wrong with it, or None if it is intact.

    With `ranks` it is collective: each rank reads a share of the files, and all get the same answer.
    """
    problem = None
    try:
        checks = _list_checks(checkpoint)
        for check in ranks.share(checks) if ranks else checks:
            check()
    except DamagedCheckpoint as error:
        problem = str(error)
    return next(filter(None, ranks.gather(problem)), None) if ranks else problem


def _list_checks(checkpoint: Path) -> list[Callable[[], None]]:
    """Return one function for each file or tensor to verify, so that ranks can share them out."""
    _, files = parse_state(checkpoint)
    with report_as_damage(INDEX):
        extents = read_index(checkpoint / "tensors").storage_data.values()
    model_files = sorted((checkpoint / "model_files").rglob("*"))
    for file in (checkpoint / "model_files", *model_files):
        if file.is_symlink():  # an export would copy what it points to into a model that may be shared
            raise DamagedCheckpoint(
                f"{file.relative_to(checkpoint)} is a link, but a checkpoint may hold only real files"
            )
    if files is not None:
        # Sorting puts the large shard files next to each other, so they go to different ranks.
        return [partial(_check_file, checkpoint, name, files[name]) for name in sorted(files)]
    # The first release wrote no checksums. So check that the JSON files parse, and verify the tensors by the
    # CRCs inside torch's zip archives.
    json_files = {file.relative_to(checkpoint).as_posix() for file in model_files if file.suffix == ".json"}
    json_files |= {"model_files/config.json", "model_files/generation_config.json"}
    return [
        *(partial(_check_json, checkpoint, name) for name in sorted(json_files)),
        *(partial(_check_zip, checkpoint, f"tensors/{p.relative_path}", p.offset, p.length) for p in extents),
    ]


def _check_file(checkpoint: Path, name: str, saved: dict[str, int]) -> None:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise DamagedCheckpoint(f"{STATE} points outside its folder, to the file {name}")
    with report_as_damage(name):
        if (size := (checkpoint / name).stat().st_size) != saved["bytes"]:
            raise DamagedCheckpoint(f"{name} has {size:,} bytes, not the {saved['bytes']:,} that were saved")
        if _crc32(checkpoint / name) != saved["crc32"]:
            raise DamagedCheckpoint(f"{name} does not match its checksum")


def _check_json(checkpoint: Path, name: str) -> None:
    with report_as_damage(name):
        json.loads((checkpoint / name).read_bytes())


def _check_zip(checkpoint: Path, name: str, offset: int, length: int) -> None:
    """Verify one tensor by the checksums in its `torch.save` zip archive, which `torch.load` ignores."""
    with report_as_damage(name), (checkpoint / name).open("rb") as file:
        if (size := file.seek(0, io.SEEK_END)) < offset + length:
            raise DamagedCheckpoint(f"{name} is cut short, at {size:,} bytes")
        file.seek(offset)
        if zipfile.ZipFile(io.BytesIO(file.read(length))).testzip():
            raise DamagedCheckpoint(f"{name} does not match its checksum")


def _crc32(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc


@contextmanager
def report_as_damage(name: str) -> Iterator[None]:
    """Turn any error from reading the file `name`, except a denied permission, into `DamagedCheckpoint`."""
    try:
        yield
    except (DamagedCheckpoint, UserError):
        raise
    except FileNotFoundError:
        raise DamagedCheckpoint(f"{name} is missing") from None
    except PermissionError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error
    except Exception as error:  # broken bytes make pickle and zipfile raise errors of any class
        raise DamagedCheckpoint(f"{name} cannot be read ({first_line(error)})") from error


# The classes that the pickled `.metadata` file may contain. `BytesStorageMetadata` is left out, since torch
# would unpickle the items that it describes without any restriction.
_ALLOWED: dict[tuple[str, str], Any] = {
    (allowed.__module__, allowed.__name__): allowed
    for allowed in (
        Metadata,
        MetadataIndex,
        metadata.ChunkStorageMetadata,
        metadata.StorageMeta,
        metadata.TensorProperties,
        metadata.TensorStorageMetadata,
        metadata._MEM_FORMAT_ENCODING,
        filesystem._StorageInfo,
        torch.serialization._get_layout,
        torch.Size,
    )
}
_ALLOWED |= {("torch", name): dtype for name, dtype in vars(torch).items() if isinstance(dtype, torch.dtype)}
# `.metadata` records the folder that it was saved to as a `PosixPath`, which is unused and so read as None.
# Python 3.13 moved that class to `pathlib._local`.
_ALLOWED |= {(module, "PosixPath"): lambda *parts: None for module in ("pathlib", "pathlib._local")}
# Early releases of Python 3.11 pickle an enum's member by its name.
_ALLOWED["builtins", "getattr"] = lambda _, name: metadata._MEM_FORMAT_ENCODING[name]


class _Unpickler(pickle.Unpickler):
    """An unpickler that builds only the classes in torch.distributed.checkpoint's `.metadata` file."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(
                f"it refers to {module}.{name}, which is not allowed in a checkpoint's metadata"
            )
        return _ALLOWED[module, name]


def read_index(folder: Path) -> Metadata:
    """Read torch.distributed.checkpoint's `.metadata`, which says where each tensor is stored.

    `folder` is a checkpoint's `tensors/`. Raises `ValueError` if a part of some tensor has no entry. A
    corrupt pickle may raise anything.
    """
    with (folder / ".metadata").open("rb") as file:
        stored = _Unpickler(file).load()
    index = Metadata(stored.state_dict_metadata, storage_data={})
    for name, tensor in stored.state_dict_metadata.items():
        if sum(chunk.sizes.numel() for chunk in tensor.chunks) != tensor.size.numel():
            raise ValueError(f"it lacks a part of {name}")  # torch would leave that part unloaded
        for chunk in tensor.chunks:
            key = MetadataIndex(name, chunk.offsets)
            extent = stored.storage_data[key]
            shard = extent.relative_path
            if Path(shard).name != shard:
                raise ValueError(f"the tensor metadata points outside its folder, to {shard}")
            if extent.offset < 0 or extent.length < chunk.sizes.numel() * tensor.properties.dtype.itemsize:
                raise ValueError(f"it leaves no room for {name}")
            index.storage_data[key] = filesystem._StorageInfo(shard, extent.offset, extent.length)
    return index


class SafeReader(FileSystemReader):
    """A torch.distributed.checkpoint reader that runs no code from the checkpoint.

    `read_index` unpickles the metadata with an allow-list. The base class already loads tensors with
    `weights_only=True`.
    """

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return read_index(Path(self.path))
