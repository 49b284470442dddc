"""Adds LoRA adapters to a model through peft, and switches them off for the reference model."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from padless.config import LoraConfig
from padless.errors import UserError
from padless.model.lora.adapted_tensors import named_adapted_tensors
from padless.model.lora.experts import replace_parameter_adapter_forward
from padless.model.lora.nf4 import nf4_layers, shapes_only
from padless.model.lora.targets import peft_targets
from padless.model.patches import import_bitsandbytes


def add_lora(model: Any, lora: LoraConfig, seed: int) -> Any:
    """Add the adapters to `model` in place, and return peft's wrapper around it."""
    import_bitsandbytes()
    import peft  # slow to import

    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        modules_to_save=lora.modules_to_save or None,
        **peft_targets(model, lora),
    )
    for name, module in model.named_modules():
        if name.endswith(tuple(lora.modules_to_save)) and nf4_layers(module):
            raise UserError(
                f"lora.modules_to_save: {name} is held in 4 bits, so it cannot be trained in full. "
                "Leave it to lora.target_modules."
            )
    torch.manual_seed(seed)  # all ranks must draw the same adapters
    try:
        with shapes_only(model):
            adapted = peft.get_peft_model(model, config).eval()
    except (ValueError, TypeError) as error:
        raise UserError(f"lora.target_modules: {error}") from error
    replace_parameter_adapter_forward(model)
    return adapted


def adapted_fraction(model: nn.Module) -> float:
    """Return the fraction of the base model's weights that have an adapter."""
    sizes, adapted = dict[int, int](), set[int]()  # by id, so that a tied tensor counts once
    for entry in named_adapted_tensors(model):
        key = id(entry.tensor)
        sizes[key] = math.prod(entry.nf4_layer.nf4.shape if entry.nf4_layer else entry.tensor.shape)
        if entry.adapters:
            adapted.add(key)
    return sum(sizes[key] for key in adapted) / sum(sizes.values())


@contextmanager
def disable_adapters(module: nn.Module) -> Iterator[None]:
    """Run the module without its adapters and token rows, which makes it the reference model.

    peft's own switch would also flip `requires_grad`, on tensors that FSDP swaps out.
    """
    layers: list[Any] = [layer for layer in module.modules() if hasattr(layer, "_disable_adapters")]
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False
