"""The files of a run's folder: its metadata (`run.json`, `config.yaml`) and its logs (`*.jsonl`)."""

import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from padless.checkpoints.migrate import upgrade_run_metadata
from padless.errors import LogWriteError, UserError
from padless.paths import write_atomically
from padless.terminal import warn

FORMAT = 1
LOCK = ".lock"
METRICS, SAMPLES, EVAL_SAMPLES = "metrics.jsonl", "samples.jsonl", "eval_samples.jsonl"
RUN_FILES = ("config.yaml", SAMPLES, EVAL_SAMPLES, METRICS, "checkpoints", "model", "adapter", "critic")


class RunFolder:
    """Locks a run's folder and writes its metadata and logs. Only the main rank creates one."""

    def __init__(self, path: Path, resuming: bool) -> None:
        self.path = path
        _refuse_to_overwrite(path, resuming)
        self._lock = FileLock(path / LOCK)
        try:
            self._lock.acquire(timeout=5)  # the ranks of a killed launcher take a moment to go
        except Timeout:
            raise UserError(f"Another process is running in {path}.") from None
        self.metadata = self._read_earlier_metadata() if resuming else upgrade_run_metadata({})

    def close(self) -> None:
        Path(self._lock.lock_file).unlink(missing_ok=True)
        self._lock.release()

    def update_metadata(self, **entries: Any) -> None:
        """Merge entries into `run.json`. An entry `config` is also written to `config.yaml`."""
        self.metadata |= {"format": FORMAT, **entries}
        text = json.dumps(dict(sorted(self.metadata.items(), key=lambda entry: entry[0] != "status")))
        with log_write_errors(file := self.path / "run.json"):
            padded = _status_prefix("running")
            write_atomically(file, text.replace(padded.rstrip(), padded, 1))
        if "config" in entries:
            with log_write_errors(file := self.path / "config.yaml"):
                write_atomically(file, yaml.safe_dump(entries["config"], sort_keys=False))

    def record_end(self, status: str, **entries: Any) -> None:
        """Record how the run ended. On a full disk, record just the status by overwriting it in place."""
        try:
            self.update_metadata(status=status, **entries)
        except LogWriteError:
            with log_write_errors(path := self.path / "run.json"), path.open("r+b") as file:
                if file.read().startswith(_status_prefix("running").encode()):
                    file.seek(0)
                    file.write(_status_prefix(status).encode())

    def append(self, name: str, rows: list[dict[str, Any]]) -> None:
        """Append rows to the JSONL file `name`, and flush them to the disk."""
        if rows:
            with log_write_errors(self.path / name), (self.path / name).open("a", encoding="utf-8") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows)
                file.flush()
                os.fsync(file.fileno())  # a checkpoint must never be ahead of the log

    def rewind(self, last_steps: dict[str, int]) -> None:
        """For a resume, cut each JSONL log back to the given step, and drop a half-written last line."""
        for name, last in last_steps.items():
            if (self.path / name).exists():
                _rewind(self.path / name, last)

    def history(self) -> list[dict[str, float]]:
        return read_history(self.path)

    def _read_earlier_metadata(self) -> dict[str, Any]:
        """Read `run.json` for a resume. If it is damaged, back it up and rely on the checkpoint's copy."""
        file = self.path / "run.json"
        try:
            return read_run_metadata(file)
        except ValueError as error:
            if not any(self.path.glob("checkpoints/step_*")):
                self.close()
                raise UserError(
                    f"{file} is damaged ({error}), and the run has no checkpoint to resume from. "
                    "Its logs are untouched. Start again in another hydra.run.dir."
                ) from error
            copy = Path(shutil.copy(file, self.path / "run.json.damaged"))
            warn(f"{file} is damaged ({error}). It is kept as {copy.name}, and the checkpoint replaces it.")
            return upgrade_run_metadata({})


def _status_prefix(status: str) -> str:
    """Return `{"status": "<status>"` at a fixed width, so `run.json` can be updated on a full disk."""
    return f'{{"status": {json.dumps(status):10}'


@contextmanager
def log_write_errors(target: Path | str) -> Iterator[None]:
    """Turn an `OSError` into a `LogWriteError` that names `target`, which the system's message does not."""
    try:
        yield
    except OSError as error:
        raise LogWriteError(f"Cannot write {target}: {error.strerror or error}.") from error


def _rewind(log: Path, last: int) -> None:
    """Remove the lines after step `last` from a JSONL log, and warn of damaged lines that remain.

    It cuts after the last line to keep, not at the first line to drop, so that one corrupted step number
    cannot delete the intact lines after it.
    """
    with log.open("r+b") as file:
        position = end = 0
        last_kept_step, is_past_last, damaged = 0, False, []
        for number, line in enumerate(file, 1):
            position += len(line)
            if not line.endswith(b"\n"):
                break
            row = parse_log_line(line)
            if row:
                is_past_last = row["step"] > last
            if is_past_last:
                continue
            end = position
            if row:
                last_kept_step = row["step"]
            else:
                damaged.append(number)
        file.truncate(end)
    if damaged:
        warn(
            f"{log}: {describe_damaged_lines(damaged)}. "
            "The other lines are intact, and training needs none of them."
        )
    elif log.name == METRICS and last_kept_step < last and not is_past_last:
        warn(
            f"{log} is cut short: it ends at step {last_kept_step}. "
            "The run resumes from its later checkpoint."
        )


def sees_lock_file(path: Path) -> bool:
    """Return whether this machine sees the lock file in the run's folder, waiting a minute for NFS."""
    deadline = time.monotonic() + 65
    while not (seen := (path / LOCK).exists()) and time.monotonic() < deadline:
        time.sleep(1)
    return seen


def _refuse_to_overwrite(path: Path, resuming: bool) -> None:
    """Raise a `UserError` if starting in `path` would overwrite the user's files or an earlier run."""
    if not (path / "run.json").exists() and not any(path.glob("checkpoints/step_*")):
        for name in RUN_FILES:
            if (path / name).exists():
                raise UserError(
                    f"{path} already holds {name}, which a run would overwrite. Use another hydra.run.dir."
                )
    existing = [name for name in (METRICS, "checkpoints", "model") if (path / name).exists()]
    if existing and not resuming:
        raise UserError(
            f"{path} already holds a run ({existing[0]}). "
            f"Pass checkpoint.resume={path} to resume it, or another hydra.run.dir."
        )
    if "model" in existing and not any(path.glob("checkpoints/step_*")):
        raise UserError(f"The run in {path} has finished, and has no checkpoint to resume from.")


def read_run_metadata(file: Path) -> dict[str, Any]:
    """Read a `run.json`, or return the defaults if it does not exist yet. Raise `ValueError` if damaged."""
    if not file.exists():
        return upgrade_run_metadata({})
    metadata = json.loads(file.read_bytes())
    if not isinstance(metadata, dict) or "format" not in metadata:
        raise ValueError("it has no `format` entry")
    if metadata["format"] != FORMAT:
        raise UserError(f"{file} is not in the format of this version of padless.")
    return upgrade_run_metadata(metadata)


def read_history(folder: Path) -> list[dict[str, float]]:
    """Return the intact lines of a run's `metrics.jsonl`."""
    file = folder / METRICS
    lines = file.read_bytes().split(b"\n") if file.exists() else []
    return [row for line in lines if (row := parse_log_line(line))]


def parse_log_line(line: bytes) -> dict[str, Any] | None:
    """Parse one line of a run's `.jsonl` file. Return None if it is damaged."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def describe_damaged_lines(numbers: list[int]) -> str:
    if len(numbers) == 1:
        return f"line {numbers[0]} is damaged, and is skipped"
    return f"{len(numbers)} lines from line {numbers[0]} on are damaged, and are skipped"
