"""How a job was started, and the shell commands that resume it or branch from it."""

import shlex
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from padless.config.tree import override_key
from padless.logging.logger import RunInfo
from padless.parallel.ranks import Ranks
from padless.paths import quote_override
from padless.run.resume_point import ResumePoint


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
