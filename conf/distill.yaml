# The batch size is SFT's, and the learning rate is half of SFT's. Neither is tuned.
defaults:
  - schema
  - common
  - _self_
  - loss: reverse_kl
  - scheduler: constant
  - data: cities
  - env: none  # listed after data, because an environment may choose its own data
  - experiment: null
  - debug: null
  - override hydra/job_logging: none

teacher:
  # Only the built-in tasks have a default teacher.
  name_or_path: ${default:null,{cities:HuggingFaceTB/SmolLM2-360M-Instruct,drawers:HuggingFaceTB/SmolLM2-360M-Instruct}}
train:
  batch_size: ${default:128,{cities:8,drawers:8,calculator:8,shapes:8}}  # prompts
optimizer:
  lr: ${default_lr:1e-5,{cities:3e-5,drawers:3e-5,calculator:3e-5,shapes:3e-5}}
