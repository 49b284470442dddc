name: fixed
size: 8  # sequences, or pairs
