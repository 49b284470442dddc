"""Starting a recipe: its command line, Hydra, sweeps and torchrun.

Only this package and `cli.py` read `sys.argv`, handle a run's signals, or choose its exit status.
"""
