"""How a run was started, and the shell commands that resume it or start a new run from its checkpoint."""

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
    # The contents of the checkpoint's `state.json`. If a resumed run has no checkpoint, those of `run.json`.
    state: dict[str, Any] = field(default_factory=dict)
    is_branch: bool = False  # the checkpoint is another run's

    @property
    def model(self) -> dict[str, Any] | None:
        """The name, revision and hashes of the original run's starting model, or None if none are stored."""
        return self.state["sources"].get("model") if self.state else None


def find_resume_point(folder: Path, resume: str | None, branch: str | None) -> ResumePoint:
    """Find the checkpoint that the run in `folder` starts from.

    That is its own latest one under `checkpoint.resume`, or else another run's under `checkpoint.branch`.
    """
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
    """How a run was launched: its recipe file, command line, world size and starting checkpoint."""

    script: Path  # the recipe's file
    ranks: int  # the world size
    # The start of the shell command that runs the recipe, without its overrides. None for a call of
    # `padless.train` from Python, which no shell command can repeat, since its data and rewards are
    # temporary.
    command: Sequence[str] | None = ()
    origin: ResumePoint = field(default_factory=ResumePoint)
    # The config keys that still have their generic default, and so may be adapted to the data. Neither the
    # user, a checkpoint nor the config of a built-in toy task has set them.
    unset_keys: frozenset[str] = frozenset()
    # Inside this context, a signal such as SIGTERM makes the run save and raise `Stopped`. By default it does
    # nothing: only a run that was started from the command line handles signals.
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
        """Return the command that runs the recipe with `overrides`, and with `changes` on top of them."""
        if self.command is None:
            return f"Repeat the call of padless.train, with these overrides: {' '.join(changes)}"
        changed_keys = set(map(override_key, changes))
        unchanged = [text for text in overrides if override_key(text) not in changed_keys]
        return shlex.join([*self.command, *unchanged, *changes])
