# For kto.py: arXiv 2402.01306.
name: kto
beta: 0.1
# If you set neither, and one label is over twice as frequent, the other's weight is raised to balance them.
desirable_weight: ${default:1.0}
undesirable_weight: ${default:1.0}
