# A data set on the Hugging Face Hub.
source: hub
name: null
subset: null
split: train
eval_split: null
