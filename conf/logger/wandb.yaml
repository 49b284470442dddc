# Also log metrics and samples to Weights & Biases.
name: wandb
mode: auto  # follows WANDB_MODE; otherwise online with an API key and offline without
project: padless
entity: null
run_name: null  # null names the run after the recipe and the overrides
group: null  # null gives each sweep a group
tags: []
