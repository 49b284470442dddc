name: sequential
seed: ${seed}
