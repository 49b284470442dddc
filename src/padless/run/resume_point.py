"""Where a run starts: at step 0, at its own latest checkpoint, or at another run's."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from padless.checkpoints.load import latest_checkpoint, read_state
from padless.errors import UserError
from padless.logging.files import read_run_metadata


@dataclass(frozen=True)
class ResumePoint:
    checkpoint: Path | None = None
    state: dict[str, Any] = field(default_factory=dict)  # the checkpoint's, or else the run's `run.json`
    is_branch: bool = False  # the checkpoint is another run's

    @classmethod
    def of(cls, folder: Path, resume: str | None, branch: str | None) -> "ResumePoint":
        if resume not in (None, "auto") and not Path(str(resume)).is_dir():
            raise UserError(f"checkpoint.resume: there is no folder {resume}.")
        if resume and (latest := latest_checkpoint(folder / "checkpoints")):
            return cls(latest, read_state(latest))
        if branch:
            if not (path := Path(branch).expanduser().resolve()).is_dir():
                raise UserError(f"checkpoint.branch: there is no folder {branch}.")
            path = latest_checkpoint(path / "checkpoints") or path
            return cls(path, read_state(path), is_branch=True)
        facts = facts_of(folder) if resume else {}
        return cls(None, facts if "config" in facts else {})

    @property
    def model(self) -> dict[str, Any] | None:
        """The identity of the model that the run started from, or None if it is new or did not record one."""
        return self.state["sources"].get("model") if self.state else None


def facts_of(folder: Path) -> dict[str, Any]:
    """Nothing if `run.json` is missing or damaged. Opening the folder as a run says which."""
    with suppress(OSError, ValueError, UserError):
        return read_run_metadata(folder / "run.json")
    return {}
