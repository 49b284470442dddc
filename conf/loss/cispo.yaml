# For grpo.py: CISPO (arXiv 2506.13585) truncates each token's importance weight instead of clipping its
# update.
surrogate: cispo
importance_cap: 5.0
reduction: token_mean
beta: 0.0
