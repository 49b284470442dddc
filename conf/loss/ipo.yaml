# For dpo.py: IPO (arXiv 2310.12036), a squared loss on summed log-probs.
name: ipo
beta: 0.1
