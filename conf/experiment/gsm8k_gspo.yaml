# @package _global_
# For grpo.py: Qwen3-0.6B learns grade-school maths with GSPO. It is meant for one GPU, but has not been
# tested on a GPU.
defaults:
  - override /model: qwen3_0.6b
  - override /loss: gspo
  - override /reward: math
  - override /data: gsm8k

data:
  prompt_template: "{prompt}\n\nReason step by step, and put the final answer in \\boxed{}."
  template_kwargs:
    enable_thinking: false
train:
  batch_size: 32
rollout:
  max_new_tokens: 512
optimizer:
  lr: 1e-6
eval:
  every: 25
checkpoint:
  every: 25
