name: bucketed
seed: ${seed}
num_buckets: null  # one a batch, up to 128
