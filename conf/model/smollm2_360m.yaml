# A larger SmolLM2, with the same tokenizer as the default 135M model.
name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct
