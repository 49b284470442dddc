"""Rewards: the built-in ones, reward models and users' functions. `combined.load_rewards` builds them.

This file imports nothing, because the subprocess that grades math answers imports this package, and importing
torch would add seconds to its start.
"""
