"""The jobs of a sweep: one that fails does not stop the others, and one command resumes them all."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from padless.errors import UserError
from padless.logging.files import RunFolder
from padless.parallel.ranks import Ranks
from padless.run.faults import failed_on_all_ranks, show_error
from padless.run.launch import Launch, key_of
from padless.run.origin import facts_of
from padless.terminal import printable


class Sweep:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.jobs = ranks, list[Launch]()
        self.failed = 0

    def has_finished(self, launch: Launch) -> bool:
        """In an earlier go at this sweep, with the same overrides. A branch has stored its origin's too."""
        facts, resumed = facts_of(launch.folder), "checkpoint.resume=auto" in launch.overrides
        before, own = (
            {each for each in overrides if key_of(each) not in ("checkpoint.resume", "engine.url")}
            for overrides in (facts.get("overrides", ()), launch.overrides)
        )
        same = own <= before if "checkpoint.branch" in map(key_of, own) else own == before
        return self.ranks.gather(
            bool(launch.sweep) and resumed and same and facts.get("status") == "finished"
        )[0]

    @contextmanager
    def job(self, launch: Launch) -> Iterator[None]:
        if not launch.sweep:
            yield
            return
        self.jobs.append(launch)
        try:
            yield
        except Exception as error:
            self.failed += 1
            if not failed_on_all_ranks(self.ranks, error):  # the others cannot be brought to the next job
                _mark_failed(launch, error)
                self.report(complete=False)
                raise
            if self.ranks.is_main:
                show_error(error)
                _mark_failed(launch, error)

    def end(self, interrupted: bool) -> None:
        if self.jobs and self.ranks.is_main:
            self.report(complete=not (interrupted or self.failed))

    def report(self, complete: bool) -> None:
        from padless.report.sweep import report  # matplotlib is slow to import

        last = self.jobs[-1]
        assert last.sweep
        try:
            report([job.folder for job in self.jobs if job.folder.is_dir()], last.sweep / "report.html")
        except (UserError, OSError) as error:
            if complete:
                sys.exit(f"Error: {printable(str(error))}")
        if not complete:
            with suppress(OSError):
                what = f"{self.failed} of the sweep's jobs failed" if self.failed else "The sweep was stopped"
                print(printable(f"{what}. To resume the unfinished jobs:\n{last.sweep_command()}"))


def _mark_failed(launch: Launch, error: Exception) -> None:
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
