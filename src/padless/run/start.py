"""What a new, resumed or branched run starts with."""

from dataclasses import dataclass
from typing import Any

from padless.errors import UserError
from padless.model.identity import ModelIdentity
from padless.run.invocation import Invocation
from padless.run.job import Job
from padless.run.resume import Changes, check_branch, check_resume
from padless.run.state import TrainState


@dataclass(frozen=True)
class Start:
    model: ModelIdentity  # which weights the model's name points to
    identity: dict[str, Any]
    progress: TrainState
    wandb_id: str | None
    notes: dict[str, str]  # for the summary

    @classmethod
    def of(
        cls,
        job: Job,
        launch: Invocation,
        changes: Changes,
        model: ModelIdentity,
        identity: dict[str, Any],
        facts: dict[str, Any],
    ) -> "Start":
        """Refuses a resume or a branch that changes too much. `facts` is the folder's `run.json`."""
        origin, before = launch.origin, launch.origin.state
        progress, notes = TrainState(**before.get("progress", {})), {}
        if jump := progress.jump_in_lr(job):
            notes["learning rate"] = jump
        if origin.is_branch:
            notes["branch"] = "\n".join(
                [f"from {origin.checkpoint}", *check_branch(launch, changes, identity)]
            )
            progress.branch(job, before)
        elif before:
            check_resume(job.cfg, launch, changes, identity, facts)
            notes["resumed"] = f"after step {progress.step}"
        if progress.step > (last := progress.last_step(job)):
            raise UserError(f"The run is at step {progress.step}, past the {last} asked for.")
        return cls(model, identity, progress, None if origin.is_branch else before.get("wandb_id"), notes)
