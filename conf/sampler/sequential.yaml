# Take the examples in the dataset's order.
name: sequential
seed: ${seed}
