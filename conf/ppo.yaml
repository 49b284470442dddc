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
  update_epochs: 2
rollout:
  group_size: 4
optimizer:
  lr: 1e-5
