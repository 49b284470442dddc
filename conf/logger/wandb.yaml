# Weights & Biases, beside metrics.jsonl.
name: wandb
mode: auto # follows WANDB_MODE; otherwise online with an API key and offline without
project: padless
entity: null
