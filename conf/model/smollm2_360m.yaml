name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct
