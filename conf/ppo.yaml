defaults:
  - schema
  - common
  - _self_
  - loss: ppo
  - scheduler: constant
  - data: cities
  - experiment: null
  - debug: null
  - override hydra/job_logging: none

train:
  batch_size: 4  # prompts
  minibatches: 2
rollout:
  group_size: 8
optimizer:
  lr: 5e-6
