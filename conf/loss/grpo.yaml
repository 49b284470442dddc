# For grpo.py: GRPO as in its paper (arXiv 2402.03300), with a sequence mean and a KL term.
ratio: token
clip_low: 0.2
clip_high: 0.2
reduction: sequence_mean
beta: 0.04
