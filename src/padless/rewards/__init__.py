"""Text in, score out."""

from padless.rewards.combined import Rewards, Score, load_rewards

__all__ = ["Rewards", "Score", "load_rewards"]
