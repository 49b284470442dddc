# Generate in the training processes, from the weights that they hold.
name: local
