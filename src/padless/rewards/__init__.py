"""Text in, score out."""

from padless.rewards.combined import Rewards, Score, load_rewards
from padless.worker.context import Context

__all__ = ["Context", "Rewards", "Score", "load_rewards"]
