# @package _global_
# For dpo.py: ORPO (arXiv 2403.07691), SFT on the chosen replies plus an odds ratio, with no reference model.
loss:
  name: orpo
  beta: 0.1  # the paper's lambda
optimizer:
  lr: ${default_lr:1e-6,{cities:2e-5,shapes:2e-5}}
