"""A dataset's images on disk, beside its tokenised examples, so that memory does not grow with their number.

An image file stays where it is, and is recorded by its path. An image that came as bytes is copied here once.
"""

import json
import os
import weakref
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from padless.errors import UserError

_RECORDS, _CONTENT, _STAMPS = "image_records", "image_content", "image_stamps"
# One for each distinct image, sorted by key. `start` and `length` locate its bytes or its path in `_CONTENT`.
_RECORD = np.dtype(
    [
        ("key", "i8"),
        ("digest", "V16"),
        ("size", "i4", 2),
        ("start", "i8"),
        ("length", "i4"),
        ("is_path", "?"),
    ],
    align=True,
)
KEY_COLLISION = "Two different images have the same hash. Save one of them again, to change its bytes."


class StoredImage(NamedTuple):
    """What is known of an image without reading it."""

    digest: bytes
    size: tuple[int, int]  # width and height, after any EXIF rotation


class ImageTable:
    """The images that `ImageTableWriter` wrote to a folder. It stays readable if the folder is replaced."""

    def __init__(self, folder: Path) -> None:
        self._records = np.asarray(np.memmap(folder / _RECORDS, _RECORD, "r"))
        self._keys = np.ascontiguousarray(self._records["key"])
        self._content = os.open(folder / _CONTENT, os.O_RDONLY)
        weakref.finalize(self, os.close, self._content)

    def get(self, key: int) -> StoredImage | None:
        index = np.searchsorted(self._keys, key)
        if index == len(self._keys) or self._keys[index] != key:
            return None
        return _to_image(self._records[index])

    def file(self, key: int) -> Path | bytes:
        """Return the path of an image's file, or else that file's content."""
        record = self._records[np.searchsorted(self._keys, key)]
        content = os.pread(self._content, int(record["length"]), int(record["start"]))
        return Path(os.fsdecode(content)) if record["is_path"] else content

    def check_apart_from(self, other: "ImageTable") -> None:
        """Raise if the two tables have different images under one key."""
        _, here, there = np.intersect1d(self._keys, other._keys, assume_unique=True, return_indices=True)
        if (self._records["digest"][here] != other._records["digest"][there]).any():
            raise UserError(KEY_COLLISION)


class ImageTableWriter:
    """Writes a dataset's distinct images to a folder. Without any image, it writes nothing."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._records: dict[int, bytes] = {}
        self._files: dict[str, IO[bytes]] = {}

    def __len__(self) -> int:
        return len(self._records)

    def get(self, key: int) -> StoredImage | None:
        return _to_image(np.frombuffer(self._records[key], _RECORD)[0]) if key in self._records else None

    def add(self, key: int, image: StoredImage, file: Path | bytes) -> None:
        content = os.fsencode(file) if isinstance(file, Path) else file
        fields = (key, *image, self._append(_CONTENT, content), len(content), isinstance(file, Path))
        self._records[key] = np.array(fields, _RECORD).tobytes()

    def watch(self, path: Path) -> None:
        """Record a file's state, for `files_are_unchanged`. Call it before reading the file."""
        self._append(_STAMPS, json.dumps([str(path), _stamp(path)]).encode() + b"\n")

    def finish(self) -> None:
        """Write the records of all images, after which `ImageTable` can read the folder."""
        if self._records:
            self._append(_RECORDS, b"".join(self._records[key] for key in sorted(self._records)))
            self._append(_STAMPS, b"")
        self.close()

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def _append(self, name: str, content: bytes) -> int:
        """Write to the end of one of the table's files, and return the offset."""
        if name not in self._files:
            self._files[name] = (self._folder / name).open("wb")
        start = self._files[name].tell()
        self._files[name].write(content)
        return start


def files_are_unchanged(folder: Path) -> bool:
    """Return whether every image file that a table was made from is as it was then."""
    with (folder / _STAMPS).open("rb") as lines:
        return all(_stamp(path) == stamp for path, stamp in map(json.loads, lines))


def _stamp(path: Path | str) -> list[int]:
    """Return what tells that a file has changed, without reading it. Any write changes a file's ctime."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _to_image(record: np.void) -> StoredImage:
    width, height = record["size"].tolist()
    return StoredImage(record["digest"].tobytes(), (width, height))
