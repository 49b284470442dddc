# @package _global_
# For grpo.py: LoRA on the built-in task. With no KL term, groups that are solved cost no update.
defaults:
  - override /lora: default

loss:
  beta: 0.0
optimizer:
  lr: 2e-4
