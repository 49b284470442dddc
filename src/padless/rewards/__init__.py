"""Rewards: the built-in ones, reward models and users' functions. `combined.load_rewards` builds them.

This file imports nothing. The math reward's worker process imports the package, and torch would add seconds
to its start.
"""
