# Rows left-padded to their microbatch's longest.
name: per_microbatch
