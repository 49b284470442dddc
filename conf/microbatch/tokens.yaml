# Fill each microbatch up to a budget of tokens.
name: tokens
max_tokens: null  # null picks a budget that suits the device
