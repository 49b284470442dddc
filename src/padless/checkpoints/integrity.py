"""A checkpoint's `state.json`, and the checksums in it that tell whether the checkpoint is whole."""

import io
import json
import pickle
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import FileSystemReader, filesystem, metadata
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex

from padless.errors import UserError, first_line
from padless.parallel.ranks import Ranks

FORMAT = 1
STATE, INDEX = "state.json", "tensors/.metadata"

Checksums = dict[str, dict[str, int]]  # by a file's path within the checkpoint


class DamagedCheckpoint(Exception):
    """Names a file of a checkpoint, and what is wrong with it."""


def checksums(checkpoint: Path, files: Iterable[Path]) -> Checksums:
    return {
        file.relative_to(checkpoint).as_posix(): {"bytes": file.stat().st_size, "crc32": _crc32(file)}
        for file in files
    }


def serialize_state(state: dict[str, Any], files: Checksums | None) -> str:
    """`state.json` holds the other files' checksums and its own, so that one rename can replace it."""
    stored = {"format": FORMAT} | state | {"files": files}
    return json.dumps(stored | {"crc32": zlib.crc32(json.dumps(stored).encode())})


def parse_state(checkpoint: Path) -> tuple[dict[str, Any], Checksums | None]:
    """The first release wrote no checksums."""
    with _reading(STATE):
        state = json.loads((checkpoint / STATE).read_bytes())
        newer = (
            f"is in format {state['format']}, which needs a newer padless" if state["format"] > FORMAT else ""
        )
        has_checksums, crc = bool(state.keys() & {"files", "crc32"}), state.pop("crc32", None)
        if has_checksums and crc != zlib.crc32(json.dumps(state).encode()):
            raise DamagedCheckpoint(f"{STATE} does not match its checksum{newer and f', or {newer}'}")
        if newer:
            raise UserError(f"{checkpoint} {newer}.")
        if not has_checksums and not (
            state.keys() >= {"recipe", "config"} and "metrics" in state["progress"]
        ):
            raise DamagedCheckpoint(f"{STATE} lacks a part of the run's state")
        return state, state.pop("files", None)


def find_damage(checkpoint: Path, ranks: Ranks | None = None) -> str | None:
    """What is wrong with it, if anything. Given the ranks, they share one reading and get the same answer."""
    found = None
    try:
        checks = _checks(checkpoint)
        for check in ranks.share(checks) if ranks else checks:
            check()
    except DamagedCheckpoint as error:
        found = str(error)
    return next(filter(None, ranks.gather(found)), None) if ranks else found


def _checks(checkpoint: Path) -> list[Callable[[], None]]:
    _, files = parse_state(checkpoint)
    with _reading(INDEX):
        places = read_index(checkpoint / "tensors").storage_data.values()
    model_files = sorted((checkpoint / "model_files").rglob("*"))
    for file in (checkpoint / "model_files", *model_files):
        if file.is_symlink():  # an export would copy what it points to into a model that may be shared
            raise DamagedCheckpoint(f"{file.relative_to(checkpoint)} is a link, where a copy belongs")
    if files is not None:
        # Sorted, the shards are neighbours, and so go to different ranks.
        return [partial(_check_file, checkpoint, name, files[name]) for name in sorted(files)]
    texts = {file.relative_to(checkpoint).as_posix() for file in model_files if file.suffix == ".json"}
    texts |= {"model_files/config.json", "model_files/generation_config.json"}
    return [
        *(partial(_check_json, checkpoint, name) for name in sorted(texts)),
        *(partial(_check_zip, checkpoint, f"tensors/{p.relative_path}", p.offset, p.length) for p in places),
    ]


def _check_file(checkpoint: Path, name: str, saved: dict[str, int]) -> None:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise DamagedCheckpoint(f"{STATE} points outside its folder, to {name}")
    with _reading(name):
        if (size := (checkpoint / name).stat().st_size) != saved["bytes"]:
            raise DamagedCheckpoint(f"{name} has {size:,} bytes, not the {saved['bytes']:,} that were saved")
        if _crc32(checkpoint / name) != saved["crc32"]:
            raise DamagedCheckpoint(f"{name} does not match its checksum")


def _check_json(checkpoint: Path, name: str) -> None:
    with _reading(name):
        json.loads((checkpoint / name).read_bytes())


def _check_zip(checkpoint: Path, name: str, offset: int, length: int) -> None:
    """`torch.save` makes each tensor a zip archive, with checksums that `torch.load` does not compare."""
    with _reading(name), (checkpoint / name).open("rb") as file:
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
def _reading(name: str) -> Iterator[None]:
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


# MERGED: Reads the index of a checkpoint's tensors, which torch pickles, without running any code of the file's.

# All that an index of tensors names. Items of bytes are left out: torch unpickles those without limits.
_ALLOWED: dict[tuple[str, str], Any] = {
    (each.__module__, each.__name__): each
    for each in (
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
_ALLOWED |= {("torch", name): each for name, each in vars(torch).items() if isinstance(each, torch.dtype)}
# The folder that it was saved to, which nothing reads. Python 3.13 moved the class.
_ALLOWED |= {(module, "PosixPath"): lambda *parts: None for module in ("pathlib", "pathlib._local")}
# Early releases of Python 3.11 pickle an enum's member by its name.
_ALLOWED["builtins", "getattr"] = lambda _, name: metadata._MEM_FORMAT_ENCODING[name]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is no part of an index")
        return _ALLOWED[module, name]


def read_index(folder: Path) -> Metadata:
    """Raises whatever a broken pickle does, or `ValueError` if it does not account for every tensor."""
    with (folder / ".metadata").open("rb") as file:
        stored = _Unpickler(file).load()
    index = Metadata(stored.state_dict_metadata, storage_data={})
    for name, tensor in stored.state_dict_metadata.items():
        if sum(chunk.sizes.numel() for chunk in tensor.chunks) != tensor.size.numel():
            raise ValueError(f"it lacks a part of {name}")  # which torch would leave as it found it
        for chunk in tensor.chunks:
            key = MetadataIndex(name, chunk.offsets)
            place = stored.storage_data[key]
            if Path(place.relative_path).name != place.relative_path:
                raise ValueError(f"it points outside its folder, to {place.relative_path}")
            if place.offset < 0 or place.length < chunk.sizes.numel() * tensor.properties.dtype.itemsize:
                raise ValueError(f"it leaves no room for {name}")
            index.storage_data[key] = filesystem._StorageInfo(place.relative_path, place.offset, place.length)
    return index


class SafeReader(FileSystemReader):
    """Its base loads the tensors themselves with `weights_only=True`."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return read_index(Path(self.path))
