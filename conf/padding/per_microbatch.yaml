# Left-pad every sequence to the longest in its microbatch.
name: per_microbatch
