"""Which of a model's weights `lora.target_modules` stands for.

peft adapts a linear layer by wrapping it. A mixture's experts are stacked in 3D parameters, and its router is
rarely a linear layer, so those go in peft's `target_parameters`. Left to itself, peft does that in only
some families.
"""

import re
from collections import Counter
from typing import Any

from torch import nn

from padless.config import LoraConfig
from padless.errors import UserError
from padless.model.multimodal import TOWERS, is_in_tower

ALL_LINEAR = "all-linear"
# peft will neither add nor load an adapter on these models' `out_proj`, which a fused kernel may pass by.
MAMBA_TYPES = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}
# Linear layers whose weight the model reads without calling them, so that a wrapper would never run.
NEVER_CALLED = r".*\.(dt_proj|router\.classifier|\w+_adapter_list\.\d+\.[01])"
# Subclasses of `nn.Linear` whose output peft's wrapper cannot add to: a tuple, or one product for each group.
NOT_PLAIN = ("Router", "GroupedLinear")
# The experts' gate and up projections are one tensor. Either set of names, or its own, selects it.
FUSED = "gate_up_proj"
FUSED_FROM = ("gate_proj", "up_proj")


def peft_targets(model: Any, lora: LoraConfig) -> dict[str, Any]:
    """The arguments of `peft.LoraConfig` that say where adapters go."""
    text = {name: part for name, part in model.named_modules() if not is_in_tower(name)}
    tensors = _adapted_as_parameters(text)
    _require_known_names(model, lora, tensors)
    if lora.experts is None:
        return _left_to_peft(model, lora)
    wanted = lora.target_modules
    if wanted == ALL_LINEAR:
        if lora.experts and model.config.model_type == "dbrx":  # it reads them from outside their module
            raise UserError("peft cannot adapt DBRX's experts. Pass lora.experts=false, or train in full.")
        modules = _linear_layers(model, text)
        parameters = [name for name, is_of_mixture in tensors.items() if lora.experts or not is_of_mixture]
    else:
        modules = [name for name, part in text.items() if _is_named(name, wanted) and _is_layer(part)]
        parameters = [name for name in tensors if _selects(wanted, name, by_alias=lora.experts)]
        _require_adaptable(model, text, modules)
    if not tensors:  # short names keep `adapter_config.json` readable
        return _left_to_peft(model, lora) if wanted != ALL_LINEAR else {"target_modules": modules}
    modules, parameters = (_not_trained_in_full(names, lora) for names in (modules, parameters))
    # As in peft, two projections in one tensor get the rank of two.
    fused = {re.escape(".".join(name.split(".")[-2:])) for name in parameters if name.endswith(FUSED)}
    return {
        "target_modules": [name for name in modules if f"{name}.weight" not in tensors],
        "target_parameters": parameters or None,
        "rank_pattern": dict.fromkeys(fused, 2 * lora.rank),
        "alpha_pattern": dict.fromkeys(fused, 2 * lora.alpha),
    }


def _left_to_peft(model: Any, lora: LoraConfig) -> dict[str, Any]:
    not_adapted = dict.fromkeys(MAMBA_TYPES, "out_proj") | {"llama4_text": "router"}
    skipped = lora.target_modules == ALL_LINEAR and not_adapted.get(model.config.model_type)
    has_towers = any(is_in_tower(name) for name, _ in model.named_modules())
    excluded = [skipped] if skipped else TOWERS if has_towers else None
    return {"target_modules": lora.target_modules, "exclude_modules": excluded}


def _adapted_as_parameters(modules: dict[str, nn.Module]) -> dict[str, bool]:
    """Each matrix that is in no plain linear layer, and whether it belongs to a mixture of experts."""
    found = {}
    for name, part in modules.items():
        kind = type(part).__name__
        for key, tensor in part.named_parameters(name, recurse=False):
            is_router = kind.endswith("Router") and tensor.ndim == 2
            if is_router or (kind.endswith("Experts") and tensor.ndim == 3):
                found[key] = True
            elif kind.endswith(NOT_PLAIN) and tensor.ndim == 2:
                found[key] = False
    return found


def _linear_layers(model: Any, modules: dict[str, nn.Module]) -> list[str]:
    from transformers.pytorch_utils import Conv1D

    shared = _shared_layers(model, modules)
    return [
        name
        for name, part in modules.items()
        if isinstance(part, nn.Linear | Conv1D)
        and part is not model.get_output_embeddings()
        and name not in shared
        and not re.fullmatch(NEVER_CALLED, name)
        and not (name.endswith(".out_proj") and model.config.model_type in MAMBA_TYPES)
    ]


def _is_layer(module: nn.Module) -> bool:
    """Experts are named through their tensors. peft refuses any other module that it cannot wrap."""
    return not type(module).__name__.endswith("Experts")


def _is_named(name: str, wanted: list[str] | str) -> bool:
    """As peft reads `target_modules`: a list of the ends of names, or a regular expression."""
    if isinstance(wanted, str):
        return bool(re.fullmatch(wanted, name))
    return any(f".{name}".endswith(f".{each}") for each in wanted)


def _selects(wanted: list[str] | str, tensor: str, by_alias: bool) -> bool:
    owner, _, key = tensor.rpartition(".")
    if _is_named(owner, wanted):
        return True
    if not by_alias:  # `down_proj` then means only the linear layers of that name
        return False
    halves = key == FUSED and all(_is_named(f"{owner}.{half}", wanted) for half in FUSED_FROM)
    return halves or _is_named(tensor, wanted)


def _not_trained_in_full(names: list[str], lora: LoraConfig) -> list[str]:
    """peft would adapt a parameter inside `modules_to_save`, and then refuse to train its module."""
    return [name for name in names if not any(f".{each}." in f".{name}." for each in lora.modules_to_save)]


def _require_known_names(model: Any, lora: LoraConfig, tensors: dict[str, bool]) -> None:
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
    """Those with one weight between them, as in Zamba. No merged model could hold an adapter for each."""
    head = model.get_output_embeddings()
    layers = {name: part for name, part in modules.items() if type(part) is nn.Linear and part is not head}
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
