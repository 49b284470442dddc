# A dataset on the Hugging Face Hub. Set `data.name`.
source: hub
name: null
subset: null
split: train
eval_split: null
