"""What the jobs that a launcher plugin starts tell the sweep and each other, through the sweep's folder."""

import json
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from padless.paths import write_atomically
from padless.run.invocation import Invocation

State = Literal["started", "finished", "failed", "stopped"]


@dataclass(frozen=True)
class SweepState:
    """Of one go at a sweep. A job that is killed, or one that is requeued, returns nothing to go by."""

    folder: Path

    def note(self, number: int, launch: Invocation, state: State) -> None:
        paths = [str(path) for path in (launch.folder, launch.sweep, launch.script)]
        self.folder.mkdir(parents=True, exist_ok=True)
        write_atomically(
            self.folder / f"{number}.json", json.dumps([state, launch.recipe, launch.overrides, paths])
        )

    def has_started(self, number: int) -> bool:
        return (self.folder / f"{number}.json").exists()

    def jobs(self) -> Iterator[tuple[Invocation, State]]:
        for file in sorted(self.folder.glob("[0-9]*.json"), key=lambda file: int(file.stem)):
            state, recipe, overrides, paths = json.loads(file.read_bytes())
            folder, sweep, script = map(Path, paths)
            yield Invocation(recipe, overrides, folder, sweep, script, 1), state

    def ask_to_stop(self) -> None:
        with suppress(OSError):
            (self.folder / "stop").touch()

    @property
    def is_asked_to_stop(self) -> bool:
        return (self.folder / "stop").exists()

    @contextmanager
    def running(self, number: int) -> Iterator[None]:
        with FileLock(self.folder / f"job_{number}.lock"):
            yield

    def wait_for_jobs(self) -> None:
        for file in list(self.folder.glob("job_*.lock")):
            with FileLock(file):
                pass

    def free_slot(self, slots: int) -> tuple[int, FileLock]:
        """Waits for one. It is taken until its lock is dropped, or the process ends."""
        while True:
            for slot in range(slots):
                with suppress(Timeout):
                    (lock := FileLock(self.folder / f"slot_{slot}.lock")).acquire(blocking=False)
                    return slot, lock
            time.sleep(0.5)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
