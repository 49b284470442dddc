"""LoRA through peft."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from padless.config import LoraConfig
from padless.errors import UserError
from padless.model.blocks import TOWERS, is_in_a_tower
from padless.model.nf4 import import_bitsandbytes, quantised_layers, shapes_only

# Peft will neither add nor load an adapter on these models' `out_proj`, which a fused kernel may pass by.
MAMBA_TYPES = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}
# What `all-linear` leaves out. Llama 4's router is a linear layer that returns a pair, on which peft's fails.
NOT_ADAPTED = dict.fromkeys(MAMBA_TYPES, "out_proj") | {"llama4_text": "router"}


def add_lora(model: Any, lora: LoraConfig, seed: int) -> Any:
    """Adds the adapters to `model` in place, and returns peft's wrapper around it."""
    import_bitsandbytes()  # or peft would
    import peft  # slow to import

    skipped = lora.target_modules == "all-linear" and NOT_ADAPTED.get(model.config.model_type)
    has_towers = any(is_in_a_tower(name) for name, _ in model.named_modules())
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=lora.target_modules,
        exclude_modules=[skipped] if skipped else TOWERS if has_towers else None,
        modules_to_save=lora.modules_to_save or None,
    )
    names = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    listed = lora.target_modules if isinstance(lora.target_modules, list) else []
    if unknown := [name for name in listed + lora.modules_to_save if name.rpartition(".")[2] not in names]:
        choices = ", ".join(sorted(name for name in names if name and not name.isdigit()))
        raise UserError(f"lora: the model has no module {unknown[0]!r}. It has {choices}.")
    for name, part in model.named_modules():
        if name.endswith(tuple(lora.modules_to_save)) and quantised_layers(part):
            raise UserError(
                f"lora.modules_to_save: {name} is held in 4 bits, so it cannot be trained in full. "
                "Leave it to lora.target_modules."
            )
    torch.manual_seed(seed)  # all ranks must draw the same adapters
    try:
        with shapes_only(model):
            wrapper = peft.get_peft_model(model, config).eval()
    except ValueError as error:
        raise UserError(f"lora.target_modules: {error}") from error
    for name, part in model.named_modules():
        if isinstance(getattr(part, "base_layer", None), nn.Conv1d):
            raise UserError(
                f"lora.target_modules: the model reads the weight of {name} directly, so an adapter there "
                "would never train. Leave it out, or train it in full with lora.modules_to_save."
            )
    return wrapper


@contextmanager
def without_adapters(module: nn.Module) -> Iterator[None]:
    """The starting model. Peft's own switch also flips `requires_grad`, on tensors that FSDP swaps out."""
    layers: list[Any] = [part for part in module.modules() if hasattr(part, "_disable_adapters")]
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False
