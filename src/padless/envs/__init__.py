"""Multi-turn RL environments and tools: the trainer's interface to users' code, and two toy environments."""
