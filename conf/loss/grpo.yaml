# For grpo.py: GRPO as in its paper (arXiv 2402.03300). It averages within each sequence first, and has a KL
# term.
ratio: token
clip_low: 0.2
clip_high: 0.2
reduction: sequence_mean
beta: 0.04
