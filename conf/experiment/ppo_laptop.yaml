# @package _global_
# For ppo.py: LoRA on both the policy and the critic, on the toy dataset `data=cities`.
defaults:
  - override /lora: default

optimizer:
  lr: 1e-4
