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
  count_resampled: ${default:true,{cities:false,drawers:false,calculator:false}}
rollout:
  group_size: 8
optimizer:
  lr: ${default:1e-6,{cities:1e-5,drawers:1e-5,calculator:1e-5,lora:x10}}
