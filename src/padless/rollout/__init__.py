"""Collecting episodes, from the distribution that training scores."""

from padless.rollout.episode import EnvSpec
from padless.rollout.generator import RolloutGenerator
from padless.rollout.rollout import Rollout, resample

__all__ = ["EnvSpec", "Rollout", "RolloutGenerator", "resample"]
