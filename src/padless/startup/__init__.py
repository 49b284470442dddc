"""Building a run's models, and fitting them into the GPU's memory."""
