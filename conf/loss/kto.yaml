# For kto.py: arXiv 2402.01306.
name: kto
beta: 0.1
desirable_weight: 1.0
undesirable_weight: 1.0
