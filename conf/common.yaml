# The groups and folders that every recipe has. A key that is not set under conf/ has the default of its field
# in src/padless/config/. `${default:a,{cities:b}}` is a, or b on data=cities. `default_lr` is the same, but
# ten times higher under LoRA, and with Muon. `${by_engine:a,b}` is a, or b with engine=vllm.
defaults:
  - _self_
  - model: smollm2_135m
  - lora: none
  - sampler: shuffled
  - padding: auto
  - microbatch: tokens
  - optimizer: adamw
  - reward: auto
  - engine: local
  - distributed: fsdp
  - logger: local

data:
  # A vLLM server's context must hold this many tokens, so the toy environments use a lower value with vLLM.
  max_length: ${default:4096,{cities:2048,drawers:${by_engine:4096,1024},calculator:${by_engine:4096,1024}}}
rollout:
  max_new_tokens: ${default:1024,{cities:8,drawers:14,calculator:32,shapes:8}}
scheduler:
  warmup_steps: ${default:0}
  warmup_ratio: ${default:0.1,{cities:0.0,drawers:0.0,calculator:0.0,shapes:0.0}}
eval:
  every: ${default:50,{cities:10,drawers:10,calculator:10,shapes:15}}

hydra:
  run:
    dir: ${run_folder:outputs/${hydra.job.name},${checkpoint.resume}}
  sweep:
    dir: ${run_folder:multirun/${hydra.job.name},${checkpoint.resume}}
  # Hydra would write .hydra/ before padless can refuse to overwrite a run. The run's config.yaml replaces it.
  output_subdir: null
  # Show Hydra's own log lines, but not a line for every request of the Hub client.
  hydra_logging:
    root:
      level: WARNING
    loggers:
      hydra:
        level: INFO
