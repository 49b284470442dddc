# The batch size and warm-up are those of the Alignment Handbook's Zephyr-7B recipe. The learning rate is
# TRL's default.
defaults:
  - schema
  - common
  - _self_
  - loss: sigmoid
  - scheduler: cosine
  - data: cities
  - experiment: null
  - debug: null
  - override hydra/job_logging: none

train:
  batch_size: ${default:128,{cities:8,shapes:8}}  # pairs
optimizer:
  lr: ${default_lr:1e-6,{cities:2e-6,shapes:2e-6}}
