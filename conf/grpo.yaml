# The batch size, learning rate and warm-up are those of Open R1's GRPO recipe for a 1.5B model on eight GPUs.
# The rate is also TRL's default.
defaults:
  - schema
  - common
  - _self_
  - loss: grpo
  - scheduler: constant
  - data: cities
  - env: none  # listed after data, because an environment may choose its own data
  - experiment: null
  - debug: null
  - override hydra/job_logging: none

train:
  batch_size: ${default:32,{cities:4,drawers:4,calculator:4,shapes:4}}  # prompts
  count_resampled: ${default:true,{cities:false,drawers:false,calculator:false,shapes:false}}
rollout:
  group_size: 8
optimizer:
  lr: ${default_lr:1e-6,{cities:1e-5,drawers:1e-5,calculator:1e-5,shapes:1e-5}}
