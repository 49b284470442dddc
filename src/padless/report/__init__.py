"""What users see of their padding: dry runs, sweep reports and the W&B workspace."""
