"""The default batch size on little data."""

from dataclasses import replace

from padless.config.data import BUILT_IN_TASKS
from padless.job import Job, sampler_of
from padless.run.launch import Launch

FEWEST_STEPS = 20  # that a run should have, if smaller batches can give them
SMALLEST_BATCH = 8


def with_fitting_batch_size(job: Job, launch: Launch) -> Job:
    """Halves a batch size that the user has not set, where the epochs would be over in a few steps."""
    train = job.cfg.train
    if (
        not launch.batch_size_is_default
        or train.max_steps is not None
        or job.cfg.data.source in BUILT_IN_TASKS
    ):
        return job
    size = train.batch_size
    while size // 2 >= SMALLEST_BATCH and train.epochs * job.sampler.size < FEWEST_STEPS * size:
        size //= 2
    # In place: the recipe holds the same section, and a resume goes by the stored config.
    train.batch_size = launch.config["train"]["batch_size"] = size
    return replace(job, sampler=sampler_of(job.cfg.sampler, job.parts, job.data, size))
