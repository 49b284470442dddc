# @package _global_
# Two tiny steps, to check that everything runs.
train:
  max_steps: 2
  batch_size: 2
rollout:
  group_size: 2
  max_new_tokens: 4
eval:
  max_examples: 2
checkpoint:
  every: 0
