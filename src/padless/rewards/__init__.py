"""Text in, score out."""

from padless.rewards.combined import Rewards, Score, load_rewards
from padless.rewards.source import source_digest

__all__ = ["Rewards", "Score", "load_rewards", "source_digest"]
