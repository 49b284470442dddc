# Shuffle the examples anew in each epoch.
name: shuffled
seed: ${seed}
