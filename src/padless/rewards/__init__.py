"""Text in, score out."""

from padless.rewards.base import Context
from padless.rewards.combined import Rewards, Score, load_rewards
from padless.rewards.source import source_digest

__all__ = ["Context", "Rewards", "Score", "load_rewards", "source_digest"]
