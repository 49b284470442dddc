name: shuffled
seed: ${seed}
