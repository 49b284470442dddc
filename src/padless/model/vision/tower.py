"""The vision tower: a multimodal model without its language model."""

import inspect
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from padless.config import ModelConfig
from padless.model.source import adapter_stack, explain_load_errors


class VisionTower(nn.Module):
    """A model's vision encoder and the projector behind it. Their parameters keep the full model's names."""

    def __init__(self, full_model: Any) -> None:
        super().__init__()
        self.model = full_model.base_model
        language_model = full_model.get_decoder()
        for name, child in list(self.model.named_children()):
            if child is language_model or "audio" in name:
                delattr(self.model, name)
        self._arguments = set(inspect.signature(self.model.get_image_features).parameters)

    def forward(self, pixel_inputs: dict[str, Tensor]) -> Tensor:
        """Return one image's `[tokens, layers, hidden]` features, given the processor's tensors for it.

        Layer 0 replaces the tokens' embeddings. Qwen3-VL has further layers, which are added to the outputs
        of the language model's first blocks.
        """
        weight = next(self.parameters())
        inputs = {
            name: value.to(weight.device, weight.dtype if value.is_floating_point() else None)
            for name, value in pixel_inputs.items()
            if name in self._arguments
        }
        outputs = self.model.get_image_features(**inputs, return_dict=True)
        layers = [outputs.pooler_output, *(getattr(outputs, "deepstack_features", None) or ())]
        return torch.stack([torch.cat(list(layer)).flatten(0, -2) for layer in layers], dim=1)


def load_tower(source: ModelConfig) -> VisionTower:
    """Load the vision tower of the model at `source`, frozen, on the CPU and in its stored precision."""
    base = adapter_stack(source)[0]
    with explain_load_errors(base):
        model = transformers.AutoModelForImageTextToText.from_pretrained(
            base.name_or_path, revision=base.revision, trust_remote_code=base.trust_remote_code, dtype="auto"
        )
    return VisionTower(model).requires_grad_(False).eval()
