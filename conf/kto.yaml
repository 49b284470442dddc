# The batch size and learning rate are DPO's.
defaults:
  - schema
  - common
  - _self_
  - loss: kto
  - scheduler: cosine
  - data: cities
  - experiment: null
  - debug: null
  - override hydra/job_logging: none

train:
  batch_size: ${default:128,{cities:8,shapes:8}}  # rows of the data
optimizer:
  lr: ${default_lr:1e-6,{cities:1e-5,shapes:1e-5}}
