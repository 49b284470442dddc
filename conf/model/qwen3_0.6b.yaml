name_or_path: Qwen/Qwen3-0.6B
