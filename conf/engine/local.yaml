# Generate in the training processes, with the weights that they already hold.
name: local
