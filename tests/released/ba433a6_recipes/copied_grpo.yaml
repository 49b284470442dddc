defaults:
  - schema
  - common
  - _self_
  - loss: grpo
  - scheduler: constant
  - data: cities
  - env: none  # after data, which it overrides
  - experiment: null
  - debug: null
  - override hydra/job_logging: none

train:
  batch_size: ${default:32,{cities:4,drawers:4,calculator:4}}  # prompts
rollout:
  group_size: 8
optimizer:
  lr: ${default_lr:1e-6,{cities:1e-5,drawers:1e-5,calculator:1e-5}}
