"""Users' environments: messages in, messages and rewards out."""

from padless.envs.environments import EnvironmentFailed, Environments, Outcome

__all__ = ["EnvironmentFailed", "Environments", "Outcome"]
