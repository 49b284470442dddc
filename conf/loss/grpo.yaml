# For grpo.py: arXiv 2402.03300.
ratio: token
clip_low: 0.2
clip_high: 0.2
reduction: sequence_mean
beta: 0.04
