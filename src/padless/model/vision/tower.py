"""The vision tower: a multimodal model without its language model."""

import inspect
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn

from padless.config import ModelConfig
from padless.errors import UserError
from padless.model.blocks import move_buffers, replace_parameters
from padless.model.loading import load_config
from padless.model.lora.merge import merge_into_towers, read_tower_adapters
from padless.model.source import adapter_stack, copy_without_quantization, explain_load_errors
from padless.model.stored_weights import WeightKeys, read_source_tensors, read_tensor_infos

# These towers keep the images of one call apart at no cost. Pixtral's masks an attention over all of them.
BATCHING_FAMILIES = ("idefics3", "smolvlm", "gemma3", "gemma4", "qwen3_vl", "qwen3_5")


class VisionTower(nn.Module):
    """A model's vision encoder and the projector behind it. Their parameters keep the full model's names.

    Attributes:
        can_batch: Whether several images' inputs may be concatenated along their first dimension.
        stored_keys: Each tensor's name in the model's weight files, if it was loaded from those.
    """

    def __init__(self, full_model: Any, stored_keys: dict[str, str] | None = None) -> None:
        super().__init__()
        self.model, self.stored_keys = full_model.base_model, stored_keys or {}
        for name in dict(self.model.named_children()).keys() - _vision_modules(full_model):
            delattr(self.model, name)
        self.can_batch = full_model.config.model_type.startswith(BATCHING_FAMILIES)
        self._arguments = set(inspect.signature(self.model.get_image_features).parameters)

    def select_inputs(self, pixel_inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return those of the processor's tensors that the tower reads."""
        return {name: value for name, value in pixel_inputs.items() if name in self._arguments}

    def forward(self, pixel_inputs: dict[str, Tensor]) -> Tensor:
        """Return an image's `[tokens, layers, hidden]` features, given the processor's tensors for it.

        Layer 0 replaces the tokens' embeddings. Qwen3-VL has further layers, which are added to the outputs
        of the language model's first blocks.
        """
        weight = next(self.parameters())
        inputs = {
            name: value.to(weight.device, weight.dtype if value.is_floating_point() else None)
            for name, value in self.select_inputs(pixel_inputs).items()
        }
        outputs = self.model.get_image_features(**inputs, return_dict=True)
        layers = [outputs.pooler_output, *(getattr(outputs, "deepstack_features", None) or ())]
        return torch.stack([torch.cat(list(layer)).flatten(0, -2) for layer in layers], dim=1)

    def place(self, device: torch.device, dtype: torch.dtype) -> "VisionTower":
        """Move the tower to the device, in this precision. Unlike `to`, it rounds no rotary frequency."""
        replace_parameters(self, lambda _, parameter: parameter.detach().to(device, dtype))
        move_buffers(self, device, dtype)
        return self


def load_tower(source: ModelConfig) -> VisionTower:
    """Load the vision tower of the model at `source`, frozen, on the CPU and with any adapters merged.

    Only the tower's tensors are read. Any that are stored in 4 bits are dequantised.
    """
    base, model = adapter_stack(source)[0], _build_without_weights(source)
    modules = _vision_modules(model)
    weight_keys, keys = WeightKeys(model, read_tensor_infos(base)), {}
    for name in model.base_model.state_dict(prefix="model."):
        if name.split(".")[1] in modules or name.count(".") == 1:
            if not (key := weight_keys.stored_key(name)):
                raise UserError(f"Cannot load the vision tower of {base.name_or_path}: it lacks {name}.")
            keys[name] = key
    stored = read_source_tensors(base, list(keys.values()))
    model.load_state_dict({name: stored[key] for name, key in keys.items()}, strict=False, assign=True)
    prefixes = tuple(f"{parent}{name}." for name in modules for parent in ("model.", ""))
    for adapter in read_tower_adapters(model, source, prefixes):
        model = merge_into_towers(model.float(), *adapter)
    return VisionTower(model, keys).requires_grad_(False).eval()


def build_meta_tower(source: ModelConfig) -> VisionTower:
    """Build the vision tower with its parameters on the meta device, so that it has shapes but no weights."""
    return VisionTower(_build_without_weights(source))


def _build_without_weights(source: ModelConfig) -> Any:
    """Build the full model with meta parameters. Its buffers are real, since weight files lack most."""
    config = copy_without_quantization(load_config(source))
    with explain_load_errors(source), init_empty_weights(include_buffers=False):
        return transformers.AutoModelForImageTextToText.from_config(
            config, trust_remote_code=source.trust_remote_code
        )


def _vision_modules(full_model: Any) -> set[str]:
    """Return the names of the backbone's children that make up the tower."""
    children, language_model = full_model.base_model.named_children(), full_model.get_decoder()
    return {name for name, child in children if child is not language_model and "audio" not in name}
