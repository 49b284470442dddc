"""The output of `padless generate`: a JSONL file that only grows, and survives a kill at any moment.

Beside it, the hidden file `.<name>.progress` says how many of its bytes are complete, and which settings
wrote them.
"""

import json
import os
import re
import zlib
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from padless.errors import UserError
from padless.logging.files import log_write_errors
from padless.paths import write_atomically

LOCK_SECONDS = 5  # the ranks of a killed launcher take a moment to go
# Characters at which `str.splitlines` would cut a line, and lone surrogates, which UTF-8 cannot hold.
_ESCAPED = re.compile("[\x85\u2028\u2029\ud800-\udfff]")


@dataclass(frozen=True)
class OutputProgress:
    """How far an output file has come."""

    identity: dict[str, Any] = field(default_factory=dict)  # the config, and digests of data, code and model
    rows: int = 0  # of the dataset, including those that got no line
    counts: Counter[str] = field(default_factory=Counter)  # for the closing summary
    size: int = 0  # bytes
    checksum: int = 0  # the CRC-32 of those bytes
    pending: int = 0  # bytes that were being appended. Any more after `size` are someone else's, and stay


class OutputFile:
    """Locks the output file and appends to it. Only the main rank uses it."""

    def __init__(self, path: Path) -> None:
        self.path = path = path.expanduser().resolve()
        self._progress_file = path.with_name(f".{path.name}.progress")
        self._lock = FileLock(path.with_name(f".{path.name}.lock"))
        self.progress = OutputProgress()

    def open(self) -> OutputProgress:
        """Take the lock, and return the progress of any earlier command. It changes nothing in the file."""
        with log_write_errors(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire(timeout=LOCK_SECONDS)
            except Timeout:
                raise UserError(f"Another command is writing {self.path}.") from None
            if self.path.exists() and (self._size() or not self.path.is_file()):
                self.progress = self._read_progress()
        return self.progress

    def close(self) -> None:
        if self._lock.is_locked:
            Path(self._lock.lock_file).unlink(missing_ok=True)
            self._lock.release()

    def drop_unsaved_lines(self) -> None:
        """Remove what a kill left of the last `append`."""
        if self.progress.size:
            with log_write_errors(self.path):
                os.truncate(self.path, self.progress.size)

    def append(self, lines: list[dict[str, Any]], **progress: Any) -> None:
        """Add lines to the file, and then record `progress`, which has fields of `OutputProgress`."""
        text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
        text = _ESCAPED.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
        data, old = text.encode(), self.progress
        size, checksum = old.size + len(data), zlib.crc32(data, old.checksum)
        new = replace(old, size=size, checksum=checksum, pending=0, **progress)
        with log_write_errors(self.path):
            if self._size() != old.size:
                raise self._changed_error()
            if old.size:
                self._record(replace(old, pending=len(data)))
                self._write_at_end(data)
            self._record(new)
            if not old.size:
                # The first lines come last, and all at once. A file with content then always has a checksum
                # that tells it from a user's own file, and a missing or empty one starts afresh.
                write_atomically(self.path, text)
        self.progress = new

    def _record(self, progress: OutputProgress) -> None:
        write_atomically(self._progress_file, json.dumps(vars(progress)))

    def _write_at_end(self, data: bytes) -> None:
        try:
            with self.path.open("ab") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            self.drop_unsaved_lines()  # a full disk leaves whole lines
            raise

    def _size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def _read_progress(self) -> OutputProgress:
        try:
            progress = OutputProgress(**json.loads(self._progress_file.read_bytes()))
        except (OSError, ValueError, TypeError):
            raise UserError(
                f"{self.path} already exists, and has no {self._progress_file.name} to go on from. Choose "
                "another output, or move the file away."
            ) from None
        checksum, left = 0, progress.size
        with self.path.open("rb") as file:
            while block := file.read(min(left, 2**20)):
                checksum, left = zlib.crc32(block, checksum), left - len(block)
        if left or checksum != progress.checksum or self._size() > progress.size + progress.pending:
            raise self._changed_error()
        return replace(progress, counts=Counter(progress.counts))

    def _changed_error(self) -> UserError:
        return UserError(
            f"{self.path} is not as padless generate left it, so it stays untouched. Choose another output, "
            "or move the file away."
        )
