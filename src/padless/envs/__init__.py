"""Multi-turn environments and tools: the trainer's interface to users' code, and the built-in tasks."""
