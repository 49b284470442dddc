# No reward beside the environment's own.
weights: {}
