"""`padless selftest`: checks this machine's losses and gradients against transformers, and times training.

It needs no network, because every model has random weights. `oracle.py` is the reference implementation,
which the test suite uses too. `cost/` estimates GPU time without a GPU.
"""
