"""Loads Hugging Face models and prepares them for training: heads, LoRA, routers and memory estimates."""
