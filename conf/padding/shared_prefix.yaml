# Pack sequences, and compute a prefix that several of them share only once.
name: shared_prefix
