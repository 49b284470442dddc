# `padless generate` trains nothing, so every rank holds the whole model.
defaults:
  - schema
  - common
  - _self_
  - data: cities
  - env: none  # listed after data, because an environment may choose its own data
  - experiment: null
  - override distributed: ddp
  - override hydra/job_logging: none

# Undo the training defaults of common.yaml: a training key that differs from its field's default is refused.
sampler:
  seed: 0
scheduler:
  warmup_ratio: 0.0
eval:
  every: 50
