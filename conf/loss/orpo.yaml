# For dpo.py: ORPO (arXiv 2403.07691), SFT on the chosen replies plus an odds ratio, with no reference model.
name: orpo
beta: 0.1  # the paper's lambda
