# A fixed number of sequences, or preference pairs, in each microbatch.
name: fixed
size: 8  # sequences, or pairs
