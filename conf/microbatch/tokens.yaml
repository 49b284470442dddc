# Fill each microbatch with up to `microbatch.max_tokens` tokens.
name: tokens
max_tokens: null  # null picks a budget that suits the device
