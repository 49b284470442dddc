# @package _global_
# For dpo.py: SimPO (arXiv 2405.14734), a margin between mean log-probs, with no reference model.
loss:
  name: simpo
  beta: 2.0
  simpo_gamma: 1.0  # the authors suggest half of beta
optimizer:
  lr: ${default_lr:1e-6,{cities:2e-5,shapes:2e-5}}
