# A model that is small enough to train on a CPU.
name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
