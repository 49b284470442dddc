# For dpo.py: SimPO (arXiv 2405.14734), a margin between mean log-probs, with no reference model.
name: simpo
beta: 2.0
simpo_gamma: 1.0  # the authors suggest half of beta
