"""Resolves `lora.target_modules` to the layers and parameters that peft should adapt.

peft adapts a linear layer by wrapping it. But the experts of a mixture are stacked in 3D parameters, and its
router is rarely a linear layer, so those must go in peft's `target_parameters`. peft does that by itself for
only some model families.
"""

import re
from collections import Counter
from typing import Any

from torch import nn

from padless.config import LoraConfig
from padless.errors import UserError
from padless.model.multimodal import TOWERS, is_in_tower

ALL_LINEAR = "all-linear"
# peft will neither add nor load an adapter on these models' `out_proj`, which a fused kernel may bypass.
MAMBA_TYPES = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}
# Linear layers whose weight the model reads without calling them, so that a wrapper would never run.
NEVER_CALLED = r".*\.(dt_proj|router\.classifier|\w+_adapter_list\.\d+\.[01])"
# Subclasses of `nn.Linear` whose output peft's wrapper cannot add to: a tuple, or one matmul for each group.
NOT_PLAIN = ("Router", "GroupedLinear")
# The experts' gate and up projections are one tensor. Either set of names, or its own, selects it.
FUSED = "gate_up_proj"
FUSED_FROM = ("gate_proj", "up_proj")


def peft_targets(model: Any, lora: LoraConfig) -> dict[str, Any]:
    """Return the arguments of `peft.LoraConfig` that say where the adapters go."""
    text_modules = {name: module for name, module in model.named_modules() if not is_in_tower(name)}
    tensors = _adapted_as_parameters(text_modules)
    _require_known_names(model, lora, tensors)
    if lora.experts is None:
        return _peft_default_targets(model, lora)
    wanted = lora.target_modules
    if wanted == ALL_LINEAR:
        if lora.experts and model.config.model_type == "dbrx":  # it reads them from outside their module
            raise UserError("peft cannot adapt DBRX's experts. Pass lora.experts=false, or train in full.")
        modules = _linear_layers(model, text_modules)
        parameters = [name for name, is_moe in tensors.items() if lora.experts or not is_moe]
    else:
        modules = [
            name for name, module in text_modules.items() if _is_named(name, wanted) and _is_layer(module)
        ]
        parameters = [name for name in tensors if _selects(wanted, name, by_alias=lora.experts)]
        _require_adaptable(model, text_modules, modules)
    if not tensors:  # short names keep `adapter_config.json` readable
        return _peft_default_targets(model, lora) if wanted != ALL_LINEAR else {"target_modules": modules}
    modules, parameters = (_not_trained_in_full(names, lora) for names in (modules, parameters))
    # As in peft, two projections in one tensor get the rank of two.
    fused = {re.escape(".".join(name.split(".")[-2:])) for name in parameters if name.endswith(FUSED)}
    return {
        "target_modules": [name for name in modules if f"{name}.weight" not in tensors],
        "target_parameters": parameters or None,
        "rank_pattern": dict.fromkeys(fused, 2 * lora.rank),
        "alpha_pattern": dict.fromkeys(fused, 2 * lora.alpha),
    }


def _peft_default_targets(model: Any, lora: LoraConfig) -> dict[str, Any]:
    """Pass `target_modules` to peft unresolved, excluding only the towers and layers that it cannot adapt."""
    not_adapted = dict.fromkeys(MAMBA_TYPES, "out_proj") | {"llama4_text": "router"}
    skipped = lora.target_modules == ALL_LINEAR and not_adapted.get(model.config.model_type)
    has_towers = any(is_in_tower(name) for name, _ in model.named_modules())
    excluded: list[str] | str | None = None
    if skipped:
        excluded = [skipped]
    elif has_towers:
        excluded = TOWERS
    return {"target_modules": lora.target_modules, "exclude_modules": excluded}


def _adapted_as_parameters(modules: dict[str, nn.Module]) -> dict[str, bool]:
    """Find the matrices that peft cannot adapt by wrapping a layer.

    The result maps each one's name to whether it belongs to a mixture of experts, as a router or as experts.
    """
    found = {}
    for name, module in modules.items():
        class_name = type(module).__name__
        for key, tensor in module.named_parameters(name, recurse=False):
            is_router = class_name.endswith("Router") and tensor.ndim == 2
            if is_router or (class_name.endswith("Experts") and tensor.ndim == 3):
                found[key] = True
            elif class_name.endswith(NOT_PLAIN) and tensor.ndim == 2:
                found[key] = False
    return found


def _linear_layers(model: Any, modules: dict[str, nn.Module]) -> list[str]:
    """Return the names of the layers that `all-linear` stands for."""
    from transformers.pytorch_utils import Conv1D

    shared = _shared_layers(model, modules)
    return [
        name
        for name, module in modules.items()
        if isinstance(module, nn.Linear | Conv1D)
        and module is not model.get_output_embeddings()
        and name not in shared
        and not re.fullmatch(NEVER_CALLED, name)
        and not (name.endswith(".out_proj") and model.config.model_type in MAMBA_TYPES)
    ]


def _is_layer(module: nn.Module) -> bool:
    """Return false for stacked experts, which are adapted as parameters and not wrapped."""
    return not type(module).__name__.endswith("Experts")


def _is_named(name: str, wanted: list[str] | str) -> bool:
    """Match a module's name as peft matches `target_modules`: by a list of suffixes, or by a regex."""
    if isinstance(wanted, str):
        return bool(re.fullmatch(wanted, name))
    return any(f".{name}".endswith(f".{suffix}") for suffix in wanted)


def _selects(wanted: list[str] | str, tensor: str, by_alias: bool) -> bool:
    """Return whether `target_modules` selects a parameter, through the name of the module that owns it.

    With `by_alias`, the parameter's own name also selects it, as do `gate_proj` and `up_proj` together for a
    fused one.
    """
    owner, _, key = tensor.rpartition(".")
    if _is_named(owner, wanted):
        return True
    if not by_alias:  # `down_proj` then means only the linear layers of that name
        return False
    halves = key == FUSED and all(_is_named(f"{owner}.{half}", wanted) for half in FUSED_FROM)
    return halves or _is_named(tensor, wanted)


def _not_trained_in_full(names: list[str], lora: LoraConfig) -> list[str]:
    """Drop the names inside `modules_to_save`.

    peft would adapt them, and then refuse to train their module.
    """
    return [name for name in names if not any(f".{saved}." in f".{name}." for saved in lora.modules_to_save)]


def _require_known_names(model: Any, lora: LoraConfig, tensors: dict[str, bool]) -> None:
    """Raise a `UserError` for a name in `target_modules` or `modules_to_save` that the model lacks."""
    modules = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    stacked = {name.rpartition(".")[2] for name in tensors} - {"weight"} if lora.experts else set()
    targets = modules | stacked | set(FUSED_FROM if FUSED in stacked else ())
    listed = lora.target_modules if isinstance(lora.target_modules, list) else []
    for names, known in ((listed, targets), (lora.modules_to_save, modules)):
        if unknown := [name for name in names if name.rpartition(".")[2] not in known]:
            choices = ", ".join(sorted(name for name in known if name and not name.isdigit()))
            raise UserError(f"lora: the model has no module {unknown[0]!r}. It has {choices}.")
    halves = {name.rpartition(".")[2] for name in listed} & set(FUSED_FROM)
    if len(halves) == 1 and not halves <= modules:
        raise UserError(
            f"lora.target_modules: the experts' gate_proj and up_proj are one tensor. Name both, or {FUSED}."
        )


def _shared_layers(model: Any, modules: dict[str, nn.Module]) -> set[str]:
    """Return the linear layers that share a weight, as in Zamba. Their adapters could not be merged."""
    head = model.get_output_embeddings()
    layers = {
        name: module for name, module in modules.items() if type(module) is nn.Linear and module is not head
    }
    uses = Counter(layer.weight for layer in layers.values())
    return {name for name, layer in layers.items() if uses[layer.weight] > 1}


def _require_adaptable(model: Any, modules: dict[str, nn.Module], names: list[str]) -> None:
    if shared := _shared_layers(model, modules).intersection(names):
        raise UserError(
            f"lora.target_modules: {min(shared)} shares its weight with another layer, so their adapters "
            "could not be merged. Leave it out."
        )
    for name in names:
        if isinstance(modules[name], nn.Conv1d) or re.fullmatch(NEVER_CALLED, name):
            raise UserError(
                f"lora.target_modules: the model reads the weight of {name} directly, so an adapter there "
                "would never train. Leave it out, or train it in full with lora.modules_to_save."
            )
