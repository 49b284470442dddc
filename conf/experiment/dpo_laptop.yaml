# @package _global_
# For dpo.py: LoRA on the toy dataset `data=cities`. The reference model is the policy without its adapters,
# so it takes no extra memory.
defaults:
  - override /lora: default

optimizer:
  lr: 1e-4
