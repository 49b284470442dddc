# The batch size, learning rate and warm-up are those of the Alignment Handbook's Zephyr-7B recipe on eight
# GPUs. The rate is also TRL's default.
defaults:
  - schema
  - common
  - _self_
  - scheduler: cosine
  - data: cities
  - experiment: null
  - debug: null
  - override hydra/job_logging: none

train:
  batch_size: ${default:128,{cities:8,calculator:8,shapes:8}}
optimizer:
  lr: ${default_lr:2e-5,{cities:2e-5,calculator:1e-4,shapes:2e-5}}
