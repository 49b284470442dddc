"""Collecting episodes, from the distribution that training scores."""

from padless.rollout.generator import Generator
from padless.rollout.play import Agent
from padless.rollout.rollout import Rollout, resample

__all__ = ["Agent", "Generator", "Rollout", "resample"]
