"""A run's lifetime: ranks, steps, checkpoints and metrics."""
