# @package _global_
# For sft.py: LoRA on the toy dataset `data=cities`, which needs little memory.
defaults:
  - override /lora: default

optimizer:
  lr: 3e-4
