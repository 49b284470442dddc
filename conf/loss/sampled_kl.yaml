# @package _global_
# For distill.py: the reverse KL, from the sampled tokens alone.
loss:
  name: sampled_kl
  importance_cap: 2.0
eval:
  temperature: ${rollout.temperature}  # greedy tokens would estimate something else
