# @package _global_
# For grpo.py: GSPO (arXiv 2507.18071) clips one probability ratio for each sequence.
loss:
  ratio: sequence
  clip_low: 3e-4
  clip_high: 4e-4
  reduction: sequence_mean
  beta: 0.0
train:
  minibatches: 4
