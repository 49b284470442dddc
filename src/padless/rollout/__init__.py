"""Running episodes on an inference engine, gathering them from all ranks, and scoring them.

This package does not decide when to generate, or with which engine. `run/rollouts.py` does that for a run.
"""

# Recipes import this package before a run prints its first line, so it must not import transformers.
from padless.rollout.rollout import Rollout, resample

__all__ = ["Rollout", "resample"]
