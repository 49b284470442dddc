name: tokens
max_tokens: null  # computed positions; null suits the device
