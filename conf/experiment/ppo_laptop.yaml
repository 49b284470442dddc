# @package _global_
# For ppo.py: LoRA on the policy and the critic, and one pass over each rollout.
defaults:
  - override /lora: default

train:
  update_epochs: 1
optimizer:
  lr: 2e-4
