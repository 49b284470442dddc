# For grpo.py: arXiv 2506.13585.
surrogate: cispo
importance_cap: 5.0
reduction: token_mean
beta: 0.0
