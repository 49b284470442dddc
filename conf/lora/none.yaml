# Train all weights.
rank: 0
