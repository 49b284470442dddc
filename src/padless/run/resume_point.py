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
