"""A run's folder: what it is (`run.json`, `config.yaml`) and what it logged (`*.jsonl`)."""

import json
import os
import time
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from padless.errors import UserError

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
        facts = path / "run.json"
        self.facts: dict[str, Any] = json.loads(facts.read_bytes()) if resuming and facts.exists() else {}

    def close(self) -> None:
        Path(self._lock.lock_file).unlink(missing_ok=True)
        self._lock.release()

    def describe(self, **facts: Any) -> None:
        self.facts |= {"format": FORMAT, **facts}
        write_atomically(self.path / "run.json", json.dumps(self.facts))
        if "config" in facts:
            write_atomically(self.path / "config.yaml", yaml.safe_dump(facts["config"], sort_keys=False))

    def append(self, name: str, rows: list[dict[str, Any]]) -> None:
        if rows:
            with (self.path / name).open("a", encoding="utf-8") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows)
                file.flush()
                os.fsync(file.fileno())  # a checkpoint must never be ahead of the log

    def rewind(self, last_steps: dict[str, int]) -> None:
        """Forget what each file logged after its step, and any line that a kill tore."""
        for name, last in last_steps.items():
            if (self.path / name).exists():
                with (self.path / name).open("r+b") as file:
                    kept = 0
                    for line in file:
                        if not line.endswith(b"\n") or json.loads(line)["step"] > last:
                            break
                        kept += len(line)
                    file.truncate(kept)

    def history(self) -> list[dict[str, float]]:
        file = self.path / METRICS
        return [json.loads(line) for line in file.read_bytes().splitlines()] if file.exists() else []


def is_in_use(path: Path) -> bool:
    """Whether this machine sees the main rank's lock. A network file system can take a minute to show it."""
    deadline = time.monotonic() + 65
    while not (seen := (path / LOCK).exists()) and time.monotonic() < deadline:
        time.sleep(1)
    return seen


def _refuse_to_overwrite(path: Path, resuming: bool) -> None:
    if not (path / "run.json").exists() and not any(path.glob("checkpoints/step_*")):
        for name in ("config.yaml", SAMPLES, EVAL_SAMPLES, METRICS, "checkpoints", "model", "adapter"):
            if (path / name).exists():
                raise UserError(
                    f"{path} already holds {name}, which a run would overwrite. Use another hydra.run.dir."
                )
    held = [name for name in (METRICS, "checkpoints", "model") if (path / name).exists()]
    if held and not resuming:
        raise UserError(
            f"{path} already holds a run ({held[0]}). "
            f"Pass checkpoint.resume={path} to carry on, or another hydra.run.dir."
        )
    if "model" in held and not any(path.glob("checkpoints/step_*")):
        raise UserError(f"The run in {path} has finished, and has no checkpoint to carry on from.")


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
