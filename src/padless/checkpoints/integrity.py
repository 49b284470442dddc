"""A checkpoint's `state.json`, and the checksums in it that tell whether the checkpoint is whole."""

import io
import json
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from padless.checkpoints.tensor_index import read_index
from padless.errors import UserError, first_line
from padless.parallel.ranks import Ranks

FORMAT = 1
STATE, INDEX = "state.json", "tensors/.metadata"

Checksums = dict[str, dict[str, int]]  # by a file's path within the checkpoint


class Damaged(Exception):
    """Names a file of a checkpoint, and what is wrong with it."""


def checksums(checkpoint: Path, files: Iterable[Path]) -> Checksums:
    return {
        file.relative_to(checkpoint).as_posix(): {"bytes": file.stat().st_size, "crc32": _crc32(file)}
        for file in files
    }


def state_text(state: dict[str, Any], files: Checksums | None) -> str:
    """`state.json` holds the other files' checksums and its own, so that one rename can replace it."""
    stored = {"format": FORMAT} | state | {"files": files}
    return json.dumps(stored | {"crc32": zlib.crc32(json.dumps(stored).encode())})


def stored_state(checkpoint: Path) -> tuple[dict[str, Any], Checksums | None]:
    """The first release wrote no checksums."""
    with _reading(STATE):
        state = json.loads((checkpoint / STATE).read_bytes())
        newer = (
            f"is in format {state['format']}, which needs a newer padless" if state["format"] > FORMAT else ""
        )
        has_checksums, crc = bool(state.keys() & {"files", "crc32"}), state.pop("crc32", None)
        if has_checksums and crc != zlib.crc32(json.dumps(state).encode()):
            raise Damaged(f"{STATE} does not match its checksum{newer and f', or {newer}'}")
        if newer:
            raise UserError(f"{checkpoint} {newer}.")
        if not has_checksums and not (
            state.keys() >= {"recipe", "config"} and "metrics" in state["progress"]
        ):
            raise Damaged(f"{STATE} lacks a part of the run's state")
        return state, state.pop("files", None)


def damage(checkpoint: Path, ranks: Ranks | None = None) -> str | None:
    """What is wrong with it, if anything. Given the ranks, they share one reading and get the same answer."""
    found = None
    try:
        checks = _checks(checkpoint)
        for check in ranks.share(checks) if ranks else checks:
            check()
    except Damaged as error:
        found = str(error)
    return next(filter(None, ranks.gather(found)), None) if ranks else found


def _checks(checkpoint: Path) -> list[Callable[[], None]]:
    _, files = stored_state(checkpoint)
    with _reading(INDEX):
        places = read_index(checkpoint / "tensors").storage_data.values()
    model_files = sorted((checkpoint / "model_files").rglob("*"))
    for file in (checkpoint / "model_files", *model_files):
        if file.is_symlink():  # an export would copy what it points to into a model that may be shared
            raise Damaged(f"{file.relative_to(checkpoint)} is a link, where a copy belongs")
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
        raise Damaged(f"{STATE} points outside its folder, to {name}")
    with _reading(name):
        if (size := (checkpoint / name).stat().st_size) != saved["bytes"]:
            raise Damaged(f"{name} has {size:,} bytes, not the {saved['bytes']:,} that were saved")
        if _crc32(checkpoint / name) != saved["crc32"]:
            raise Damaged(f"{name} does not match its checksum")


def _check_json(checkpoint: Path, name: str) -> None:
    with _reading(name):
        json.loads((checkpoint / name).read_bytes())


def _check_zip(checkpoint: Path, name: str, offset: int, length: int) -> None:
    """`torch.save` makes each tensor a zip archive, with checksums that `torch.load` does not compare."""
    with _reading(name), (checkpoint / name).open("rb") as file:
        if (size := file.seek(0, io.SEEK_END)) < offset + length:
            raise Damaged(f"{name} is cut short, at {size:,} bytes")
        file.seek(offset)
        if zipfile.ZipFile(io.BytesIO(file.read(length))).testzip():
            raise Damaged(f"{name} does not match its checksum")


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
    except (Damaged, UserError):
        raise
    except FileNotFoundError:
        raise Damaged(f"{name} is missing") from None
    except PermissionError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error
    except Exception as error:  # broken bytes make pickle and zipfile raise errors of any class
        raise Damaged(f"{name} cannot be read ({first_line(error)})") from error
