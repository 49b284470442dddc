"""Models of a real family's shape, with seeded random weights and SmolLM2's tokenizer.

python benchmarks/random_models.py FOLDER   # saves the hybrid, for a profile or for `--model`
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from harness import SMOLLM2
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3_5TextConfig, Qwen3Config

QWEN3_SHAPE = {  # Qwen3-0.6B's
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
# Qwen3.5-9B's at an eighth of the width: a quarter as many heads, of half the size.
HYBRID_SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 32,
    "full_attention_interval": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}


def save_qwen3(folder: str | Path) -> str:
    return _save(Qwen3Config, QWEN3_SHAPE, folder)


def save_hybrid(folder: str | Path, **changes: Any) -> str:
    """Three gated DeltaNet layers to each one of attention. `changes` are to the config."""
    return _save(Qwen3_5TextConfig, HYBRID_SHAPE | changes, folder)


def _save(config_class: Any, shape: dict[str, Any], folder: str | Path) -> str:
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    config = config_class(
        **shape,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=HYBRID_SHAPE["num_hidden_layers"])
    arguments = parser.parse_args()
    save_hybrid(arguments.folder, num_hidden_layers=arguments.layers)
