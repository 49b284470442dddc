# The next size of the same family, with the same tokenizer.
name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct
