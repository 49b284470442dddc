defaults:
  - schema
  - common
  - _self_
  - loss: reverse_kl
  - scheduler: constant
  - data: cities
  - env: none  # after data, which it overrides
  - experiment: null
  - debug: null
  - override hydra/job_logging: none

teacher:
  # On your own data, you name it.
  name_or_path: ${default:null,{cities:HuggingFaceTB/SmolLM2-360M-Instruct,drawers:HuggingFaceTB/SmolLM2-360M-Instruct}}
train:
  batch_size: ${default:128,{cities:8,drawers:8,calculator:8}}  # prompts
optimizer:
  lr: ${default:1e-5,{cities:3e-5,drawers:3e-5,calculator:3e-5,lora:x10}}
