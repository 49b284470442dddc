# For reward_model.py: -log sigmoid of the chosen score minus the rejected score.
name: bradley_terry
center: 0.0
