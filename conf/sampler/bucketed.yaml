# Draw each batch from examples of similar length.
name: bucketed
seed: ${seed}
num_buckets: null  # null is one bucket for each batch, up to 128
