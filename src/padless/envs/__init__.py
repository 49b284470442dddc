"""Multi-turn environments and tools: the trainer's interface to users' code, and the built-in tasks."""

from padless.envs.environments import EnvironmentFailed, Environments, EnvResult

__all__ = ["EnvResult", "EnvironmentFailed", "Environments"]
