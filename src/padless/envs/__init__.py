"""Users' environments: messages in, messages and rewards out."""

from padless.envs.environments import EnvironmentFailed, Environments, EnvResult

__all__ = ["EnvResult", "EnvironmentFailed", "Environments"]
