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
  batch_size: 8
optimizer:
  lr: 2e-5
