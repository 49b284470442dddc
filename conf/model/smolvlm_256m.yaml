# A vision-language model that is small enough to train on a CPU.
name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
