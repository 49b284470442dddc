# @package _global_
# For grpo.py: LoRA on the built-in task. There is no KL term, so groups that are already solved are skipped
# in the update.
defaults:
  - override /lora: default

loss:
  beta: 0.0
optimizer:
  lr: 2e-4
