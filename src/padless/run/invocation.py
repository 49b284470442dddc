"""How a run was started: the checkpoint that it starts from, and the commands that resume or branch it."""

import shlex
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from padless.checkpoints.load import latest_checkpoint, read_state
from padless.config.tree import override_key
from padless.errors import UserError
from padless.logging.files import read_run_metadata
from padless.logging.logger import RunInfo
from padless.parallel.ranks import Ranks
from padless.paths import quote_override


@dataclass(frozen=True)
class ResumePoint:
    """The checkpoint that a run starts from, and what is stored about it. Both are empty for a new run."""

    checkpoint: Path | None = None
    # The checkpoint's `state.json`, or the `run.json` of a resumed run that stopped before it saved one.
    state: dict[str, Any] = field(default_factory=dict)
    is_branch: bool = False  # the checkpoint is another run's

    @property
    def model(self) -> dict[str, Any] | None:
        """The identity of the model that the run started from, or None if it is new or did not record one."""
        return self.state["sources"].get("model") if self.state else None


def find_resume_point(folder: Path, resume: str | None, branch: str | None) -> ResumePoint:
    """Resolve `checkpoint.resume` and `checkpoint.branch` for the run in `folder`."""
    if resume not in (None, "auto") and not Path(str(resume)).is_dir():
        raise UserError(f"checkpoint.resume: there is no folder {resume}.")
    if resume and (latest := latest_checkpoint(folder / "checkpoints")):
        return ResumePoint(latest, read_state(latest))
    if branch:
        path = Path(branch).expanduser().resolve()
        if not path.is_dir():
            raise UserError(f"checkpoint.branch: there is no folder {branch}.")
        path = latest_checkpoint(path / "checkpoints") or path
        return ResumePoint(path, read_state(path), is_branch=True)
    metadata = read_metadata_if_intact(folder) if resume else {}
    return ResumePoint(None, metadata if "config" in metadata else {})


def read_metadata_if_intact(folder: Path) -> dict[str, Any]:
    """Return a run's `run.json`, or an empty dict if that is missing or damaged."""
    with suppress(OSError, ValueError, UserError):
        return read_run_metadata(folder / "run.json")
    return {}


@dataclass(frozen=True)
class Invocation(RunInfo):
    """What a run needs to know about its launch, beyond its config."""

    script: Path  # the recipe's file
    ranks: int  # the world size
    # The shell words that start the recipe, up to its overrides. None under `padless.train`, whose data
    # and rewards are removed when it returns, so that no shell command could repeat the run.
    command: Sequence[str] | None = ()
    origin: ResumePoint = field(default_factory=ResumePoint)
    # Keys with a general default, which neither the user, a checkpoint nor a built-in task has set.
    unset_keys: frozenset[str] = frozenset()
    # Inside this context, a signal makes the run save and raise `Stopped`. Only a command handles signals.
    stop_on_signals: Callable[[Ranks], AbstractContextManager[object]] = nullcontext

    def resume_command(self, *changes: str) -> str:
        """Return the command that resumes this run, with `changes` as further overrides."""
        resume = f"checkpoint.resume={quote_override(self.folder)}"
        return self.format_command(self.overrides, [*changes, resume])

    def branch_command(self, checkpoint: Path | None, *changes: str) -> str:
        """Return the command that starts a new run from `checkpoint`, or from step 0 if it is None."""
        starting_keys = ("checkpoint.resume", "checkpoint.branch")
        overrides = [text for text in self.overrides if override_key(text) not in starting_keys]
        branch = [f"checkpoint.branch={quote_override(checkpoint)}"] if checkpoint else []
        return self.format_command(overrides, [*changes, *branch])

    def format_command(self, overrides: list[str], changes: list[str]) -> str:
        """Return the command that runs the recipe with `overrides`. Each of `changes` replaces its key's."""
        if self.command is None:
            return f"Repeat the call of padless.train, with these overrides: {' '.join(changes)}"
        changed_keys = set(map(override_key, changes))
        unchanged = [text for text in overrides if override_key(text) not in changed_keys]
        return shlex.join([*self.command, *unchanged, *changes])
