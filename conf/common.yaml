# The groups and folders that every recipe has. Keys are in src/padless/config/, with the defaults that are
# not set here.
# `${default:a,{cities:b}}` is a, or b on that built-in task. `default_lr` is ten times that under LoRA.
# `${by_engine:a,b}` is a, or b with vLLM.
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
  # A server's context must hold this much, and the built-in environments' episodes are short.
  max_length: ${default:4096,{cities:2048,drawers+vllm:1024,calculator+vllm:1024}}
rollout:
  max_new_tokens: ${default:1024,{cities:8,drawers:14,calculator:32}}
scheduler:
  warmup_steps: ${default:0}
  warmup_ratio: ${default:0.1,{cities:0.0,drawers:0.0,calculator:0.0}}
eval:
  every: ${default:50,{cities:10,drawers:10,calculator:10}}

hydra:
  run:
    dir: ${run_folder:outputs/${hydra.job.name},${checkpoint.resume}}
  sweep:
    dir: ${run_folder:multirun/${hydra.job.name},${checkpoint.resume}}
  # Hydra would write .hydra/ before padless can refuse to overwrite a run. See config.yaml instead.
  output_subdir: null
  # Hydra's own lines, without every request that the Hub client makes.
  hydra_logging:
    root:
      level: WARNING
    loggers:
      hydra:
        level: INFO
  help:
    header: Post-train a language model without computing padding.
    footer: |
      == Examples ==
      padless ${hydra.job.name} sampler=bucketed sampler.seed=42
      padless ${hydra.job.name} data=file data.path=rows.jsonl model.name_or_path=Qwen/Qwen3-0.6B
      padless ${hydra.job.name} data=file data.path=rows.jsonl dry_run=true
      padless ${hydra.job.name} -m padding=global,auto logger=wandb
