# @package _global_
# For grpo.py: LoRA on the toy dataset `data=cities`. There is no KL term, so the update skips prompts whose
# completions all got the same reward.
defaults:
  - override /lora: default

loss:
  beta: 0.0
optimizer:
  lr: 2e-4
