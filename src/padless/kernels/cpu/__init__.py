"""Faster attention, linear layers and matmuls on a CPU. On a GPU, `matmul.py` calls torch's matmuls."""
