"""The jobs of a sweep: a failed job does not stop the others, and one command resumes them all."""

import json
import shlex
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from padless.config.tree import override_key
from padless.errors import UserError
from padless.launch.process import show_error
from padless.logging.files import RunFolder
from padless.parallel.failures import failed_on_all_ranks
from padless.parallel.ranks import Ranks
from padless.paths import quote_override, write_atomically
from padless.run.invocation import Invocation, read_metadata_if_intact
from padless.terminal import printable

JobStatus = Literal["started", "finished", "failed", "stopped"]


@dataclass(frozen=True)
class SweepState:
    """The status of a sweep's jobs that joblib or submitit runs in other processes, kept in shared files.

    Files are needed because a job that is killed or requeued returns nothing. Each start of a sweep,
    including a resume, has its own folder.
    """

    folder: Path
    is_local: bool  # the jobs run on the machine that started the sweep

    def record(self, job_number: int, invocation: Invocation, status: JobStatus) -> None:
        paths = [str(path) for path in (invocation.folder, invocation.sweep, invocation.script)]
        fields = [status, invocation.recipe, invocation.overrides, paths, invocation.command]
        self.folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self.folder / f"{job_number}.json", json.dumps(fields))

    def has_started(self, job_number: int) -> bool:
        return (self.folder / f"{job_number}.json").exists()

    def read_jobs(self) -> Iterator[tuple[Invocation, JobStatus]]:
        for file in sorted(self.folder.glob("[0-9]*.json"), key=lambda file: int(file.stem)):
            status, recipe, overrides, paths, command = json.loads(file.read_bytes())
            folder, sweep, script = map(Path, paths)
            yield Invocation(recipe, overrides, folder, sweep, script, 1, command), status

    def request_stop(self) -> None:
        with suppress(OSError):
            (self.folder / "stop").touch()

    @property
    def stop_requested(self) -> bool:
        return (self.folder / "stop").exists()

    def job_lock(self, job_number: int) -> FileLock:
        """Return the file lock that a local job holds while it runs, so the sweep can wait for it."""
        return FileLock(self.folder / f"job_{job_number}.lock")

    def wait_for_jobs(self) -> None:
        for file in list(self.folder.glob("job_*.lock")):
            with FileLock(file):
                pass

    def acquire_slot(self, num_slots: int) -> tuple[int, FileLock]:
        """Wait for a free slot, such as a GPU, and return its index with the lock that reserves it."""
        while True:
            for slot in range(num_slots):
                lock = FileLock(self.folder / f"slot_{slot}.lock")
                with suppress(Timeout):
                    lock.acquire(blocking=False)
                    return slot, lock
            time.sleep(0.5)


class Sweep:
    """Tracks how a sweep's jobs end, then writes the report and prints how to resume the unfinished ones."""

    def __init__(self, overrides: list[str]) -> None:
        self.num_failed, self.was_stopped = 0, False
        self._overrides = overrides  # as typed, with all the swept values
        self._jobs = list[Invocation]()
        self._state: SweepState | None = None
        self._hydra_cfg: Any = None

    def start(self, hydra_cfg: Any, state: SweepState | None) -> None:
        """Record the sweep's Hydra settings. `state` is None if its jobs run in this process."""
        self._hydra_cfg, self._state = hydra_cfg, state

    @contextmanager
    def job(self, invocation: Invocation, ranks: Ranks) -> Iterator[None]:
        """Catch and report an exception from one run of a sweep, so that the sweep's next run can start.

        The exception propagates if the run is not part of a sweep, or if only some ranks failed.
        """
        if not invocation.sweep:
            yield
            return
        self._jobs.append(invocation)
        try:
            yield
        except Exception as error:
            self.num_failed += 1
            if not failed_on_all_ranks(ranks, error):  # the other ranks are stuck in a collective
                record_failure(invocation, error)
                self._report(complete=False)
                raise
            if ranks.is_main:
                show_error(error)
                record_failure(invocation, error)
        ranks.failures.clear()  # their tracebacks would keep this job's models in memory

    def finish(self, interrupted: bool) -> None:
        """Write the sweep's HTML report, if any of its jobs has run. Call it on the main rank only."""
        if self._state:
            self._collect_jobs(self._state, interrupted)
        if self._jobs:
            self._report(complete=not (interrupted or self.num_failed or self.was_stopped))

    def _collect_jobs(self, state: SweepState, interrupted: bool) -> None:
        with suppress(KeyboardInterrupt):
            state.wait_for_jobs()  # submitit stops waiting as soon as one job is killed
        self.was_stopped = state.stop_requested
        for invocation, status in state.read_jobs():
            self._jobs.append(invocation)
            if status == "failed":
                self.num_failed += 1
            elif status != "finished":
                self.was_stopped = True
        if interrupted and not state.is_local:
            command = shlex.join(["padless", "report", str(state.folder.parent)])
            text = f"The submitted jobs keep running. For their report, once they have ended:\n{command}"
            print(printable(text))
        else:
            shutil.rmtree(state.folder, ignore_errors=True)

    def _report(self, complete: bool) -> None:
        from padless.report.page import write_report  # matplotlib is slow to import

        sweep_folder = self._jobs[-1].sweep
        assert sweep_folder
        try:
            folders = [job.folder for job in self._jobs if job.folder.is_dir()]
            write_report(folders, sweep_folder / "report.html")
        except (UserError, OSError) as error:
            if complete:
                sys.exit(f"Error: {printable(str(error))}")
        if complete:
            return
        text = (
            f"{self.num_failed} of the sweep's jobs failed." if self.num_failed else "The sweep was stopped."
        )
        if self._hydra_cfg.sweeper._target_.endswith(".BasicSweeper"):  # others would choose different jobs
            text += f" To resume the unfinished jobs:\n{self._resume_command(sweep_folder)}"
        with suppress(OSError):
            print(printable(text))

    def _resume_command(self, sweep_folder: Path) -> str:
        """Return the command that skips the finished jobs and resumes the others."""
        job = self._jobs[-1]
        changes = [f"hydra.sweep.dir={quote_override(sweep_folder)}", "checkpoint.resume=auto"]
        if not job.folder.name.isdecimal() and "checkpoint.resume=auto" not in job.overrides:
            # A job's folder may be named after its overrides, so keep `checkpoint.resume` out of that name.
            excluded = [*self._hydra_cfg.job.config.override_dirname.exclude_keys, "checkpoint.resume"]
            changes.append(f"hydra.job.config.override_dirname.exclude_keys=[{','.join(excluded)}]")
        return job.format_command(["-m", *self._overrides], changes)


def has_finished(invocation: Invocation, ranks: Ranks) -> bool:
    """Return whether a resumed sweep can skip this job because it has finished. All ranks must call it."""

    def identifying(overrides: Iterable[str]) -> set[str]:
        return {text for text in overrides if override_key(text) not in ("checkpoint.resume", "engine.url")}

    metadata = read_metadata_if_intact(invocation.folder)
    stored, given = identifying(metadata.get("overrides", ())), identifying(invocation.overrides)
    # A run started with `checkpoint.branch` also stores the overrides that it inherited from the checkpoint.
    is_same_job = given <= stored if "checkpoint.branch" in map(override_key, given) else given == stored
    is_resumed_sweep = bool(invocation.sweep) and "checkpoint.resume=auto" in invocation.overrides
    return ranks.gather(is_resumed_sweep and is_same_job and metadata.get("status") == "finished")[0]


def record_failure(invocation: Invocation, error: Exception) -> None:
    """Write a `run.json` for a job that failed before it had one, so that the sweep's report lists it."""
    with suppress(UserError, OSError):
        if "config" not in read_metadata_if_intact(invocation.folder):
            invocation.folder.mkdir(exist_ok=True)
            folder = RunFolder(invocation.folder, resuming=False)
            folder.update_metadata(
                recipe=invocation.recipe,
                overrides=invocation.overrides,
                status="failed",
                error=invocation.error_for_log(error),
            )
            folder.close()
