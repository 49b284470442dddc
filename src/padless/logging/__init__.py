"""Where a run's metrics and samples go: its folder, the terminal, W&B and TensorBoard."""
