"""How far a run has come: in its steps, its data and its schedule."""

import math
from dataclasses import dataclass, field
from typing import Any

from padless.optim import lr_multiplier
from padless.run.job import Job


@dataclass
class TrainState:
    """The last whole step. With the run's identity and its tensors, this is a checkpoint."""

    step: int = 0
    batches_drawn: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    evaluation_due: bool = True
    evaluation: str = ""  # the `evaluation_digest` of the held-out figures in `metrics`
    remembered: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    had_signal: bool = False  # in RL: some step has had something to teach the policy
    # Steps beyond the epochs' batches. A branch to other data adds some, and resampling takes some away.
    extra_steps: int = 0

    def last_step(self, job: Job) -> int:
        if job.cfg.train.max_steps is not None:
            return job.steps
        last = job.steps + self.extra_steps
        return max(last, self.step) if self.extra_steps < 0 else last  # resampling may overshoot the epochs

    def count_step(self, job: Job, batches_drawn: int) -> None:
        if job.cfg.train.count_resampled:
            self.extra_steps -= batches_drawn - self.batches_drawn - 1
        self.step, self.batches_drawn = self.step + 1, batches_drawn

    def share_of_lr(self, job: Job, step: int) -> float:
        return lr_multiplier(job.cfg.scheduler.in_steps(self.last_step(job)), step, self.last_step(job))

    def jump_in_lr(self, job: Job) -> str | None:
        """A schedule spans the run, so a change of length moves the rate."""
        if not (rate := self.metrics.get("train/lr")) or self.step >= self.last_step(job):
            return None
        same_step, next_step = (job.cfg.optimizer.lr * self.share_of_lr(job, self.step + n) for n in (0, 1))
        if math.isclose(rate, same_step, rel_tol=1e-6):
            return None
        return f"jumps from {rate:.2g} to {next_step:.2g}, on a schedule of {self.last_step(job):,} steps"

    def branch(self, job: Job, state: dict[str, Any]) -> None:
        """Keeps the place in the data, as far as that means anything under the new run's settings."""
        old_size, same_data = (
            state["config"]["train"]["batch_size"],
            state["fingerprint"] == job.data.fingerprint,
        )

        def now(batches: int) -> int:
            if not (same_data and isinstance(old_size, int)):  # which a variable of the environment is not
                return batches if same_data else 0
            epoch, batch = divmod(batches, math.ceil(job.sampler.size / old_size))
            return epoch * len(job.sampler) + batch * old_size // job.cfg.train.batch_size

        # Resampling draws more batches than it makes steps, so the two are counted apart.
        self.batches_drawn, self.extra_steps = (
            now(self.batches_drawn),
            self.step - now(self.step - self.extra_steps),
        )
        self.metrics, self.evaluation_due = (
            {},
            bool(job.cfg.checkpoint.best),
        )  # its first step may be the best
