"""How a job was started, and the commands that carry on from it."""

import os
import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path

from padless.config.typed import override_key
from padless.launch.caller import CALLER_FOLDER
from padless.launch.torchrun import SERVER_OPTIONS
from padless.logging.logger import RunInfo
from padless.paths import quote_override
from padless.run.resume_point import ResumePoint


@dataclass(frozen=True)
class Invocation(RunInfo):
    script: Path
    ranks: int
    origin: ResumePoint = field(default_factory=ResumePoint)
    # Keys with a general default, which neither the user, a checkpoint nor a built-in task has set.
    unset_keys: frozenset[str] = frozenset()

    def resume_command(self, *changes: str) -> str:
        return self._command(self.overrides, [*changes, f"checkpoint.resume={quote_override(self.folder)}"])

    def branch_command(self, checkpoint: Path | None, *changes: str) -> str:
        """A new run from the checkpoint, or from the start."""
        overrides = [
            each
            for each in self.overrides
            if override_key(each) not in ("checkpoint.resume", "checkpoint.branch")
        ]
        branch = [f"checkpoint.branch={quote_override(checkpoint)}"] if checkpoint else []
        return self._command(overrides, [*changes, *branch])

    def sweep_command(self, unnamed: list[str]) -> str:
        """Skips the jobs that have finished, and resumes the others. `unnamed` keys name no folder."""
        assert self.sweep
        sweep = [f"hydra.sweep.dir={quote_override(self.sweep)}", "checkpoint.resume=auto"]
        if not self.folder.name.isdecimal() and "checkpoint.resume=auto" not in self.overrides:
            # The jobs' folders may be named after their overrides, which the new one must not change.
            excluded = [*unnamed, "checkpoint.resume"]
            sweep.append(f"hydra.job.config.override_dirname.exclude_keys=[{','.join(excluded)}]")
        return self._command(["-m", *_split_command_line()[1]], sweep)

    def _command(self, overrides: list[str], changes: list[str]) -> str:
        if CALLER_FOLDER in os.environ:  # the data and rewards that it was given are gone once it returns
            return f"Repeat the call of padless.train, with these overrides: {' '.join(changes)}"
        script = sys.argv[0]
        start = ["python", script] if script.endswith(".py") else script.split()
        if "LOCAL_RANK" in os.environ:
            nproc = int(os.environ.get("LOCAL_WORLD_SIZE", self.ranks))
            # Each machine adds its own --node-rank, unless Slurm supplies it.
            machines = [f"--nnodes={self.ranks // nproc}", f"--master-addr={os.environ.get('MASTER_ADDR')}"]
            start = [
                "padless",
                "launch",
                f"--nproc={nproc}",
                *(machines if self.ranks > nproc else []),
                *shlex.split(os.environ.get(SERVER_OPTIONS, "")),
                script,
            ]
        kept = [each for each in overrides if override_key(each) not in map(override_key, changes)]
        return shlex.join([*start, *_split_command_line()[0], *kept, *changes])


def _split_command_line() -> tuple[list[str], list[str]]:
    """The flags that name configs, and the overrides."""
    flags, overrides, arguments = [], [], iter(sys.argv[1:])
    for argument in arguments:
        if argument.startswith(("--config-", "-cd", "-cn", "-cp")):
            flags += [argument] if "=" in argument else [argument, next(arguments)]
        elif not argument.startswith("-"):
            overrides.append(argument)
    return flags, overrides
