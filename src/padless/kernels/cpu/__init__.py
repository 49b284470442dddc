"""Faster attention, linear layers and matmuls on a CPU. On a GPU, `matmul.py` falls back to torch's own."""
