# @package _global_
# For distill.py: the reverse KL, estimated from the sampled tokens alone.
loss:
  name: sampled_kl
  importance_cap: 2.0
eval:
  temperature: ${rollout.temperature}  # the estimate is biased unless the tokens are sampled
