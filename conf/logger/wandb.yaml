# Weights & Biases, beside metrics.jsonl.
name: wandb
mode: auto # follows WANDB_MODE; otherwise online with an API key and offline without
project: padless
entity: null
run_name: null # the recipe and the overrides. In a sweep, each job's overrides follow the name
group: null # the sweep
tags: []
