rank: 0  # all weights train
