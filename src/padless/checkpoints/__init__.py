"""Saves, verifies, loads and migrates checkpoints, and exports them as Hugging Face models."""
