"""MERGED: write this module's docstring."""

from torch import nn

from padless.model.blocks import transformer_blocks
from padless.model.lora.experts import disable_expert_recomputation


def apply_activation_checkpointing(module: nn.Module) -> None:
    """Gradient checkpointing. Transformers' own works only in training mode, which turns dropout on."""
    for block in transformer_blocks(module):
        vars(block)["padless_checkpointed"] = True
        disable_expert_recomputation(block)
