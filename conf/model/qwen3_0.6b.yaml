# A small reasoning model, for one GPU.
name_or_path: Qwen/Qwen3-0.6B
