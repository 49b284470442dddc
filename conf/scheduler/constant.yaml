# Keep the learning rate constant after the warm-up.
name: constant
