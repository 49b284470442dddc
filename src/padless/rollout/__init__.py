"""Generation in process, from the distribution that training scores."""

from padless.rollout.generator import Generator
from padless.rollout.rollout import Rollout, resample

__all__ = ["Generator", "Rollout", "resample"]
