"""How far a run has come: in its steps, its data and its learning-rate schedule."""

import math
from dataclasses import dataclass, field
from typing import Any

from padless.optim import lr_multiplier
from padless.run.job import Job


@dataclass
class TrainState:
    """A run's state after its last completed step. Checkpoints store these fields under `progress`."""

    step: int = 0
    batches_drawn: int = 0  # from the sampler. A step that resamples draws more than one
    metrics: dict[str, float] = field(default_factory=dict)  # of that step
    evaluation_due: bool = True  # that step is to be evaluated, and has not been yet
    evaluation: str = ""  # the `evaluation_digest` of the held-out metrics in `metrics`
    # The step and held-out metrics of the latest evaluation that was at step 0 or a multiple of `eval.every`.
    scheduled_evaluation: dict[str, float] = field(default_factory=dict)
    initial_state: dict[str, str] = field(default_factory=dict)  # a hash of each first value in `run.state`
    remembered: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # for `Run.remembered`
    had_signal: bool = False  # in RL: some step has had rewards that the policy could learn from
    # By dataset: the number of episodes in its latest batches in a row that exceeded `env.max_failed`.
    failure_streaks: dict[str, int] = field(default_factory=dict)
    # A correction to the step count that `train.epochs` gives. It is positive for a run that starts from
    # another run's checkpoint on new data, and negative once dynamic sampling has used up extra batches.
    extra_steps: int = 0

    def last_step(self, job: Job) -> int:
        """Return the number of the step at which the run will end."""
        if job.cfg.train.max_steps is not None:
            return job.num_steps
        last = job.num_steps + self.extra_steps
        return max(last, self.step) if self.extra_steps < 0 else last  # resampling may overshoot the epochs

    def advance(self, job: Job, batches_drawn: int) -> None:
        """Count a completed step. `batches_drawn` is the total number of batches taken from the sampler."""
        if job.cfg.train.count_resampled:
            self.extra_steps -= batches_drawn - self.batches_drawn - 1
        self.step += 1
        self.batches_drawn = batches_drawn

    def latest_evaluation(self, job: Job) -> dict[str, float]:
        """Return the step and the held-out metrics of the latest evaluation, for `Run.evaluation`.

        The extra evaluation of a run's last step counts only while that step is the last. So a run that is
        resumed with more steps sees the same values as one that had those steps from the start.
        """
        held_out = {name: value for name, value in self.metrics.items() if name.startswith("eval/")}
        if held_out and self.step >= self.last_step(job):
            return {"step": self.step} | held_out
        return dict(self.scheduled_evaluation)

    def lr_multiplier(self, job: Job, step: int) -> float:
        """Return the factor by which the schedule scales the learning rate at a step."""
        last_step = self.last_step(job)
        return lr_multiplier(job.cfg.scheduler.in_steps(last_step), step, last_step)

    def describe_lr_jump(self, job: Job) -> str | None:
        """Describe how the learning rate jumps if a resume changed the run's length, and so its schedule."""
        last_lr, base_lr = self.metrics.get("train/lr"), job.cfg.optimizer.lr
        if not last_lr or self.step >= self.last_step(job):
            return None
        if math.isclose(last_lr, base_lr * self.lr_multiplier(job, self.step), rel_tol=1e-6):
            return None
        next_lr = base_lr * self.lr_multiplier(job, self.step + 1)
        return f"jumps from {last_lr:.2g} to {next_lr:.2g}, on a schedule of {self.last_step(job):,} steps"

    def start_branch(self, job: Job, checkpoint_state: dict[str, Any], is_same_data: bool) -> None:
        """Adapt the state loaded from another run's checkpoint to this run's data and batch size.

        On the same data the sampler continues where it was. On other data it starts from the beginning.
        """
        old_batch_size = checkpoint_state["config"]["train"]["batch_size"]

        def convert(old_batches: int) -> int:
            if not is_same_data:
                return 0
            if not isinstance(old_batch_size, int):  # it is stored as `${oc.env:...}`
                return old_batches
            job.loader.read_for((old_batches + 1) * old_batch_size)  # to see whether an epoch has ended
            epoch, batch = divmod(old_batches, math.ceil(job.sampler.size / old_batch_size))
            return epoch * len(job.sampler) + batch * old_batch_size // job.cfg.train.batch_size

        # With dynamic sampling a step may use several batches, so convert batches and steps separately.
        self.batches_drawn = convert(self.batches_drawn)
        self.extra_steps = self.step - convert(self.step - self.extra_steps)
        self.metrics = {}
        self.evaluation_due = bool(job.cfg.checkpoint.best)  # the starting checkpoint may stay the best
