# For distill.py: the generalised Jensen-Shannon divergence. It is near the forward KL at a small `loss.beta`,
# and near the reverse KL at a large one.
name: jsd
beta: 0.5
