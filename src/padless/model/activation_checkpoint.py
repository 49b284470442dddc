"""Activation checkpointing, which `train.gradient_checkpointing` turns on."""

from torch import nn

from padless.kernels.block_forward import enable_checkpointing
from padless.model.blocks import transformer_blocks
from padless.model.lora.apply import disable_expert_recomputation


def apply_activation_checkpointing(module: nn.Module) -> None:
    """Make each transformer block recompute its activations in the backward pass.

    transformers' own implementation works only in training mode, which would turn dropout on. padless's
    implementation is in `kernels/block_forward.py`, and needs a model that a `Policy`, `Critic` or
    `RewardModel` already wraps.
    """
    for block in transformer_blocks(module):
        enable_checkpointing(block)
        disable_expert_recomputation(block)
