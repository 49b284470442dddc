# For kto.py: KTO (arXiv 2402.01306), on replies that are labelled good or bad.
name: kto
beta: 0.1
# If you set neither, and one label is over twice as frequent, the rarer label's weight is raised to match.
desirable_weight: ${default:1.0}
undesirable_weight: ${default:1.0}
