"""Faster attention, linear layers and matmuls for runs on a CPU. None of this is used on a GPU."""
