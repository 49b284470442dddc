"""Text in, score out."""

from padless.envs.context import RunContext
from padless.rewards.combined import Rewards, Score, load_rewards

__all__ = ["Rewards", "RunContext", "Score", "load_rewards"]
