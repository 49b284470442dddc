"""A run's lifetime: its entry point, steps, checkpoints and metrics."""

from padless.run.entry import recipe
from padless.run.run import Run
from padless.run.step import Step

__all__ = ["Run", "Step", "recipe"]
