"""A vision encoder with the shape of Qwen3-VL-8B's and random weights, for the cases in `gpu_cases.py`.

Qwen's own encoder reads its image's size from a tensor, so it cannot run on the meta device. This one has
SigLIP's blocks of the same size, without Qwen's rotary positions, patch embedding and projectors.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, SiglipVisionConfig
from transformers.models.siglip.modeling_siglip import SiglipEncoder

PATCHES, IMAGE_TOKENS = 4096, 1024  # of an image of 1,024 x 1,024 pixels
SHAPE = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}


def flash_attention(
    _: Any, query: Tensor, key: Tensor, value: Tensor, *__: Any, **___: Any
) -> tuple[Tensor, None]:
    """Call FlashAttention directly. On the meta device, SDPA would write out the attention matrix."""
    states = (tensor.transpose(1, 2) for tensor in (query, key, value))
    flash = torch.ops.aten._flash_attention_forward
    output, *_rest = flash(*states, None, None, PATCHES, PATCHES, 0.0, False, False)
    return output, None


def build_vision_encoder(device: torch.device) -> Callable[[], object]:
    """Return a function that encodes one image in bf16, eagerly and without gradients."""
    AttentionInterface.register("benchmark_flash", flash_attention)
    with device:
        encoder = SiglipEncoder(SiglipVisionConfig(**SHAPE, attn_implementation="benchmark_flash"))
        patches = torch.randn(1, PATCHES, SHAPE["hidden_size"], dtype=torch.bfloat16)
    return partial(encoder.requires_grad_(False).bfloat16(), patches)
