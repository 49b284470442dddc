# No reward, except for any that the environment gives.
weights: {}
