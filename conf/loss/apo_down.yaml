# For dpo.py: APO-down (arXiv 2408.06266), for chosen replies that are worse than the model's own.
name: apo_down
beta: 0.1
