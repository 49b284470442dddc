# No reward besides the environment's.
weights: {}
