"""Where a run's metrics and samples go: its files, the console and W&B."""
