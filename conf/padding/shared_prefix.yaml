# Packed, with each shared start computed once.
name: shared_prefix
