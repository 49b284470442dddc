# For dpo.py: APO-zero (arXiv 2408.06266), for chosen replies that are better than the model's own.
name: apo_zero
beta: 0.1
