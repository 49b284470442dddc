# The batch size is DPO's, and the learning rate lies between DPO's and SFT's. Neither is tuned.
defaults:
  - schema
  - common
  - _self_
  - loss: bradley_terry
  - scheduler: cosine
  - data: cities
  - experiment: null
  - debug: null
  - override hydra/job_logging: none

train:
  batch_size: ${default:128,{cities:8,shapes:8}}  # pairs
optimizer:
  lr: ${default_lr:1e-5,{cities:1e-4,shapes:1e-4}}
