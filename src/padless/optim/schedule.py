"""The learning-rate schedules."""

import math

from padless.config import SchedulerConfig


def lr_multiplier(cfg: SchedulerConfig, step: int, steps: int) -> float:
    """Return the fraction of the peak learning rate at `step` of `steps`, counting from 1."""
    if step <= cfg.warmup_steps:
        return step / cfg.warmup_steps
    progress = (step - 1 - cfg.warmup_steps) / (steps - cfg.warmup_steps)
    decay = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return cfg.final_fraction + (1 - cfg.final_fraction) * decay[cfg.name]
