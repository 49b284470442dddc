"""A run's folder: what it is (`run.json`, `config.yaml`) and what it logged (`*.jsonl`)."""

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


class RunFolder:
    """Only the main rank has one."""

    def __init__(self, path: Path, resuming: bool) -> None:
        self.path = path
        _refuse_to_overwrite(path, resuming)
        self._lock = FileLock(path / LOCK)
        try:
            self._lock.acquire(timeout=5)  # the ranks of a killed launcher take a moment to go
        except Timeout:
            raise UserError(f"Another process is running in {path}.") from None
        self.facts: dict[str, Any] = self._earlier_facts() if resuming else upgrade_run_metadata({})

    def close(self) -> None:
        Path(self._lock.lock_file).unlink(missing_ok=True)
        self._lock.release()

    def describe(self, **facts: Any) -> None:
        self.facts |= {"format": FORMAT, **facts}
        text = json.dumps(dict(sorted(self.facts.items(), key=lambda fact: fact[0] != "status")))
        with log_write_errors(file := self.path / "run.json"):
            write_atomically(file, text.replace(_opening("running").rstrip(), _opening("running"), 1))
        if "config" in facts:
            with log_write_errors(file := self.path / "config.yaml"):
                write_atomically(file, yaml.safe_dump(facts["config"], sort_keys=False))

    def describe_end(self, status: str, **facts: Any) -> None:
        """Records how the run ended. On a full disk only the status is, by overwriting its few bytes."""
        try:
            self.describe(status=status, **facts)
        except LogWriteError:
            with log_write_errors(path := self.path / "run.json"), path.open("r+b") as file:
                if file.read().startswith(_opening("running").encode()):
                    file.seek(0)
                    file.write(_opening(status).encode())

    def append(self, name: str, rows: list[dict[str, Any]]) -> None:
        if rows:
            with log_write_errors(self.path / name), (self.path / name).open("a", encoding="utf-8") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows)
                file.flush()
                os.fsync(file.fileno())  # a checkpoint must never be ahead of the log

    def rewind(self, last_steps: dict[str, int]) -> None:
        """Forget what each file logged after its step, and any line that a kill tore."""
        for name, last in last_steps.items():
            if (self.path / name).exists():
                _rewind(self.path / name, last)

    def history(self) -> list[dict[str, float]]:
        return read_history(self.path)

    def _earlier_facts(self) -> dict[str, Any]:
        """A checkpoint also says what the run is, so a run that has one can do without `run.json`."""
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
            kept = Path(shutil.copy(file, self.path / "run.json.damaged"))
            warn(f"{file} is damaged ({error}). It is kept as {kept.name}, and the checkpoint replaces it.")
            return upgrade_run_metadata({})


def _opening(status: str) -> str:
    """How a `run.json` starts, at one length for every status."""
    return f'{{"status": {json.dumps(status):10}'


@contextmanager
def log_write_errors(place: Path | str) -> Iterator[None]:
    """The system's error for a failed write does not say which file it was."""
    try:
        yield
    except OSError as error:
        raise LogWriteError(f"Cannot write {place}: {error.strerror or error}.") from error


def _rewind(log: Path, last: int) -> None:
    """Cuts after the last line that belongs, so that a damaged line never takes whole ones with it."""
    with log.open("r+b") as file:
        end, reached, beyond, damaged, position = 0, 0, False, [], 0
        for number, line in enumerate(file, 1):
            position += len(line)
            if not line.endswith(b"\n"):
                break
            if not (row := parse_log_line(line)):
                if not beyond:
                    damaged.append(number)
            elif not (beyond := row["step"] > last):
                reached = row["step"]
            if not beyond:
                end = position
        file.truncate(end)
    if damaged:
        warn(
            f"{log}: {describe_damaged_lines(damaged)}. The other lines are intact, and training needs none of them."
        )
    elif log.name == METRICS and reached < last and not beyond:
        warn(f"{log} is cut short: it ends at step {reached}. The run resumes from its later checkpoint.")


def is_in_use(path: Path) -> bool:
    """Whether this machine sees the main rank's lock. A network file system can take a minute to show it."""
    deadline = time.monotonic() + 65
    while not (seen := (path / LOCK).exists()) and time.monotonic() < deadline:
        time.sleep(1)
    return seen


def _refuse_to_overwrite(path: Path, resuming: bool) -> None:
    if not (path / "run.json").exists() and not any(path.glob("checkpoints/step_*")):
        for name in (
            "config.yaml",
            SAMPLES,
            EVAL_SAMPLES,
            METRICS,
            "checkpoints",
            "model",
            "adapter",
            "critic",
        ):
            if (path / name).exists():
                raise UserError(
                    f"{path} already holds {name}, which a run would overwrite. Use another hydra.run.dir."
                )
    held = [name for name in (METRICS, "checkpoints", "model") if (path / name).exists()]
    if held and not resuming:
        raise UserError(
            f"{path} already holds a run ({held[0]}). "
            f"Pass checkpoint.resume={path} to resume it, or another hydra.run.dir."
        )
    if "model" in held and not any(path.glob("checkpoints/step_*")):
        raise UserError(f"The run in {path} has finished, and has no checkpoint to resume from.")


def read_run_metadata(file: Path) -> dict[str, Any]:
    """Of a `run.json`, if it is written yet. Raises `ValueError` if it is damaged."""
    if not file.exists():
        return upgrade_run_metadata({})
    facts = json.loads(file.read_bytes())
    if not isinstance(facts, dict) or "format" not in facts:
        raise ValueError("it states no format")
    if facts["format"] != FORMAT:
        raise UserError(f"{file} is not in the format of this version of padless.")
    return upgrade_run_metadata(facts)


def read_history(folder: Path) -> list[dict[str, float]]:
    file = folder / METRICS
    lines = file.read_bytes().split(b"\n") if file.exists() else []
    return [row for line in lines if (row := parse_log_line(line))]


def parse_log_line(line: bytes) -> dict[str, Any] | None:
    """A line of one of a run's `.jsonl` files, unless it is damaged."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def describe_damaged_lines(numbers: list[int]) -> str:
    if len(numbers) == 1:
        return f"line {numbers[0]} is damaged, and is skipped"
    return f"{len(numbers)} lines from line {numbers[0]} on are damaged, and are skipped"
