# For grpo.py: DAPO (arXiv 2503.14476) averages over tokens, raises the upper clip, resamples groups with
# equal rewards and penalises long completions.
ratio: token
clip_low: 0.2
clip_high: 0.28
reduction: token_mean
beta: 0.0
resample_rounds: 3
overlong_fraction: 0.2  # the paper penalises the last 4,096 of 20,480 tokens
