# For reward_model.py.
name: bradley_terry
center: 0.0
