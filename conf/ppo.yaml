# The learning rate and the penalty for a missing EOS are those of TRL's PPO example.
defaults:
  - schema
  - common
  - _self_
  - loss: ppo
  - scheduler: constant
  - data: cities
  - env: none  # listed after data, because an environment may choose its own data
  - experiment: null
  - debug: null
  - override hydra/job_logging: none

train:
  batch_size: ${default:32,{cities:4,drawers:4,calculator:4,shapes:4}}  # prompts
  minibatches: 2
rollout:
  group_size: 8
optimizer:
  lr: ${default_lr:3e-6,{cities:5e-6,drawers:5e-6,calculator:5e-6,shapes:5e-6}}
