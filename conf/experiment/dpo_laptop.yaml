# @package _global_
# For dpo.py: LoRA on the built-in task. The reference takes no memory of its own.
defaults:
  - override /lora: default

optimizer:
  lr: 1e-4
