"""Save models that have a real architecture, seeded random weights and SmolLM2's tokenizer.

    python benchmarks/random_models.py FOLDER

The command saves the hybrid model, which has Qwen3.5's architecture, for profiling or for another
benchmark's `--model`.
"""

from pathlib import Path
from typing import Any

import torch
from harness import SMOLLM2, build_parser
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3_5TextConfig, Qwen3Config

QWEN3_SHAPE = {  # Qwen3-0.6B
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
# Qwen3.5-9B at an eighth of the width: it has a quarter as many heads, and each is half the size.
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
    """Save a random model with the architecture and size of Qwen3-0.6B, and return its folder."""
    return _save(Qwen3Config, QWEN3_SHAPE, folder)


def save_hybrid(folder: str | Path, **config_overrides: Any) -> str:
    """Save a random model with three gated DeltaNet layers per attention layer, and return its folder."""
    return _save(Qwen3_5TextConfig, HYBRID_SHAPE | config_overrides, folder)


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
    parser = build_parser(__doc__)
    parser.add_argument("folder", type=Path, help="where to save the model")
    parser.add_argument("--layers", type=int, default=HYBRID_SHAPE["num_hidden_layers"], help="the depth")
    arguments = parser.parse_args()
    save_hybrid(arguments.folder, num_hidden_layers=arguments.layers)
