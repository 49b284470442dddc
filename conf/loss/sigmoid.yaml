# For dpo.py.
name: sigmoid
beta: 0.1
label_smoothing: 0.0
