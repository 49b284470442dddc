# For grpo.py: Dr. GRPO (arXiv 2503.20783) divides by neither a group's standard deviation nor a completion's
# length.
ratio: token
clip_low: 0.2
clip_high: 0.2
reduction: constant_length
scale_by_std: false
beta: 0.0
