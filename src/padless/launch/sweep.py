"""The jobs of a sweep: one that fails does not stop the others, and one command resumes them all."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from padless.config.typed import override_key
from padless.errors import UserError
from padless.launch.plugins import Dispatch
from padless.launch.process import show_error
from padless.logging.files import RunFolder
from padless.parallel.failures import failed_on_all_ranks
from padless.parallel.ranks import Ranks
from padless.run.invocation import Invocation
from padless.run.resume_point import facts_of
from padless.terminal import printable


class Sweep:
    def __init__(self) -> None:
        self.jobs = list[Invocation]()
        self.failed = self.stopped = 0
        self.dispatch: Dispatch | None = None
        self._hydra: Any = None

    def begin(self, hydra: Any) -> None:
        self._hydra, self.dispatch = hydra, Dispatch.of(hydra)

    @contextmanager
    def job(self, launch: Invocation, ranks: Ranks) -> Iterator[None]:
        """One that runs in this process."""
        if not launch.sweep:
            yield
            return
        self.jobs.append(launch)
        try:
            yield
        except Exception as error:
            self.failed += 1
            if not failed_on_all_ranks(ranks, error):  # the others cannot be brought to the next job
                mark_failed(launch, error)
                self._report(complete=False)
                raise
            if ranks.is_main:
                show_error(error)
                mark_failed(launch, error)

    def end(self, interrupted: bool) -> None:
        """On the main rank."""
        if self.dispatch:
            self._collect(self.dispatch, interrupted)
        if self.jobs:
            self._report(complete=not (interrupted or self.failed or self.stopped))

    def _collect(self, dispatch: Dispatch, interrupted: bool) -> None:
        ledger, may_go_on = dispatch.ledger, interrupted and not dispatch.is_local
        with suppress(KeyboardInterrupt):
            ledger.wait_for_jobs()  # submitit stops waiting for them at the first that is killed
        for launch, state in ledger.jobs():
            self.jobs.append(launch)
            self.failed += state == "failed"
            self.stopped += state in ("started", "stopped")
        self.stopped = self.stopped or ledger.is_asked_to_stop
        if may_go_on:
            command = shlex.join(["padless", "report", str(ledger.folder.parent)])
            print(
                printable(
                    f"Jobs that were submitted go on. For their report, once they have ended:\n{command}"
                )
            )
        else:
            ledger.remove()

    def _report(self, complete: bool) -> None:
        from padless.report.page import write_report

        last = self.jobs[-1]
        assert last.sweep
        try:
            write_report([job.folder for job in self.jobs if job.folder.is_dir()], last.sweep / "report.html")
        except (UserError, OSError) as error:
            if complete:
                sys.exit(f"Error: {printable(str(error))}")
        if not complete:
            text = f"{self.failed} of the sweep's jobs failed." if self.failed else "The sweep was stopped."
            if self._hydra.sweeper._target_.endswith(".BasicSweeper"):  # others would choose other jobs
                unnamed = list(self._hydra.job.config.override_dirname.exclude_keys)
                text += f" To resume the unfinished jobs:\n{last.sweep_command(unnamed)}"
            with suppress(OSError):
                print(printable(text))


def has_finished(launch: Invocation, ranks: Ranks) -> bool:
    """In an earlier go at this sweep, with the same overrides. A branch has stored its origin's too."""
    facts, resumed = facts_of(launch.folder), "checkpoint.resume=auto" in launch.overrides
    before, own = (
        {each for each in overrides if override_key(each) not in ("checkpoint.resume", "engine.url")}
        for overrides in (facts.get("overrides", ()), launch.overrides)
    )
    same = own <= before if "checkpoint.branch" in map(override_key, own) else own == before
    return ranks.gather(bool(launch.sweep) and resumed and same and facts.get("status") == "finished")[0]


def mark_failed(launch: Invocation, error: Exception) -> None:
    """For a job that failed before it had a `run.json`, so that the report has it too."""
    with suppress(UserError, OSError):
        if "config" not in facts_of(launch.folder):
            launch.folder.mkdir(exist_ok=True)
            folder = RunFolder(launch.folder, resuming=False)
            folder.describe(
                recipe=launch.recipe,
                overrides=launch.overrides,
                status="failed",
                error=launch.storable(error),
            )
            folder.close()
