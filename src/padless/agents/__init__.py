"""Trains agents that own their loop, by serving the policy to them through an OpenAI-compatible endpoint."""
