# For distill.py: near the forward KL at a small beta, and near the reverse KL at a large one.
name: jsd
beta: 0.5
