"""LoRA and QLoRA: choosing layers, adding and merging adapters, and frozen weights in NF4."""
