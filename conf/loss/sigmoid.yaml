# For dpo.py: the original DPO loss (arXiv 2305.18290).
name: sigmoid
beta: 0.1
label_smoothing: 0.0
