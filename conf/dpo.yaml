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
  batch_size: 8  # pairs
optimizer:
  lr: 2e-6
