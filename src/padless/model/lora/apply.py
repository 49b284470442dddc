"""Adds LoRA adapters to a model through peft, and switches them off for the reference model.

peft adapts a linear layer by wrapping it. But an MoE's experts are stacked in 3D parameters, and its router
is rarely a linear layer, so those must be listed in peft's `target_parameters`. peft does that by itself for
only some model families. So this module resolves `lora.target_modules` itself, and supplies the forward pass
for the adapters of those parameters.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from padless.config import LoraConfig
from padless.errors import UserError
from padless.model.lora.adapted_tensors import named_adapted_tensors
from padless.model.lora.dora import replace_dora_forward
from padless.model.lora.nf4 import nf4_layers, shapes_only
from padless.model.multimodal import TOWERS, is_in_tower
from padless.model.patches import import_bitsandbytes

ALL_LINEAR = "all-linear"
# peft will neither add nor load an adapter on these models' `out_proj`, which a fused kernel may bypass.
MAMBA_TYPES = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}
# Linear layers whose weight the model reads without calling them, so that a wrapper would never run.
NEVER_CALLED = r".*\.(dt_proj|router\.classifier|\w+_adapter_list\.\d+\.[01])"
# Class-name suffixes of `nn.Linear` subclasses that peft cannot wrap, because they return a tuple or do a
# grouped matmul.
NOT_PLAIN = ("Router", "GroupedLinear")
# The experts' gate and up projections are one tensor. Select it by its own name, or by naming both halves.
FUSED = "gate_up_proj"
FUSED_FROM = ("gate_proj", "up_proj")


def add_lora(model: Any, lora: LoraConfig, seed: int) -> Any:
    """Add the adapters to `model` in place, and return peft's wrapper around it."""
    import_bitsandbytes()
    import peft  # slow to import

    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        use_rslora=lora.use_rslora,
        use_dora=lora.use_dora,
        modules_to_save=lora.modules_to_save or None,
        **peft_targets(model, lora),
    )
    if lora.use_dora and config.target_parameters:
        raise UserError(
            f"peft's DoRA cannot adapt stacked experts or routers, such as {min(config.target_parameters)}. "
            "Pass lora.experts=false, or list other layers in lora.target_modules."
        )
    for name, module in model.named_modules():
        if name.endswith(tuple(lora.modules_to_save)) and nf4_layers(module):
            raise UserError(
                f"lora.modules_to_save: {name} is held in 4 bits, so it cannot be trained in full. List it "
                "in lora.target_modules instead."
            )
    torch.manual_seed(seed)  # all ranks must draw the same adapters
    try:
        with shapes_only(model):
            adapted = peft.get_peft_model(model, config).eval()
    except (ValueError, TypeError) as error:
        raise UserError(f"lora.target_modules: {error}") from error
    replace_parameter_adapter_forward(model)
    replace_dora_forward(model)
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
    """Run the module without its LoRA adapters and trained embedding rows, as the reference model.

    peft's own `disable_adapter` would also change `requires_grad`, on parameters that FSDP swaps in and out.
    """
    layers: list[Any] = [layer for layer in module.modules() if hasattr(layer, "_disable_adapters")]
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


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
            raise UserError(
                "peft cannot add LoRA adapters to DBRX's experts. Pass lora.experts=false, or train without "
                "LoRA."
            )
        modules = _linear_layers(model, text_modules)
        parameters = [name for name, is_moe in tensors.items() if lora.experts or not is_moe]
    else:
        named = [name for name in text_modules if _is_named(name, wanted)]
        # Stacked MoE experts go in peft's `target_parameters`, so leave them out of `target_modules`.
        modules = [name for name in named if not type(text_modules[name]).__name__.endswith("Experts")]
        parameters = [name for name in tensors if _selects(wanted, name, by_alias=lora.experts)]
        _require_adaptable(model, text_modules, modules)
    if not tensors:  # short names keep `adapter_config.json` readable
        return _peft_default_targets(model, lora) if wanted != ALL_LINEAR else {"target_modules": modules}
    modules, parameters = (_not_trained_in_full(names, lora) for names in (modules, parameters))
    # As in peft, a fused `gate_up_proj` gets twice the LoRA rank, since it holds two projections. Its alpha
    # grows so that its scaling stays that of the other layers.
    fused = {re.escape(".".join(name.split(".")[-2:])) for name in parameters if name.endswith(FUSED)}
    return {
        "target_modules": [name for name in modules if f"{name}.weight" not in tensors],
        "target_parameters": parameters or None,
        "rank_pattern": dict.fromkeys(fused, 2 * lora.rank),
        "alpha_pattern": dict.fromkeys(fused, (math.sqrt(2) if lora.use_rslora else 2) * lora.alpha),
    }


def _peft_default_targets(model: Any, lora: LoraConfig) -> dict[str, Any]:
    """Return `peft.LoraConfig` arguments that let peft resolve `target_modules` by itself.

    The arguments exclude only vision and audio encoders, and layers that peft cannot adapt.
    """
    not_adapted = dict.fromkeys(MAMBA_TYPES, "out_proj") | {"llama4_text": "router"}
    skipped = lora.target_modules == ALL_LINEAR and not_adapted.get(model.config.model_type)
    excluded: list[str] | str | None = None
    if skipped:
        excluded = [skipped]
    elif any(is_in_tower(name) for name, _ in model.named_modules()):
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


def _is_named(name: str, wanted: list[str] | str) -> bool:
    """Match a module's name as peft matches `target_modules`: by a list of suffixes, or by a regex."""
    if isinstance(wanted, str):
        return bool(re.fullmatch(wanted, name))
    return any(f".{name}".endswith(f".{suffix}") for suffix in wanted)


def _selects(wanted: list[str] | str, tensor: str, by_alias: bool) -> bool:
    """Return whether `wanted`, the value of `target_modules`, selects the parameter named `tensor`.

    It does if it matches the module that owns the parameter. With `by_alias`, matching the parameter's own
    name counts too, as does naming both `gate_proj` and `up_proj` for a fused `gate_up_proj`.
    """
    owner, _, key = tensor.rpartition(".")
    if _is_named(owner, wanted):
        return True
    if not by_alias:  # `down_proj` then means only the linear layers of that name
        return False
    halves = key == FUSED and all(_is_named(f"{owner}.{half}", wanted) for half in FUSED_FROM)
    return halves or _is_named(tensor, wanted)


def _not_trained_in_full(names: list[str], lora: LoraConfig) -> list[str]:
    """Return the `names` that lie outside `lora.modules_to_save`.

    If peft added an adapter inside such a module, it would no longer train that module in full.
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
            f"lora.target_modules: the experts' gate_proj and up_proj are one tensor. Name both, or {FUSED}, "
            "but not just one of the two."
        )


def _shared_layers(model: Any, modules: dict[str, nn.Module]) -> set[str]:
    """Return the linear layers that share a weight, as in Zamba. Their adapters could not be merged."""
    head = model.get_output_embeddings()
    layers = {name: item for name, item in modules.items() if type(item) is nn.Linear and item is not head}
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


def replace_parameter_adapter_forward(model: nn.Module) -> None:
    """Replace the forward pass of peft's `ParamWrapper`, which adapts stacked experts and routers.

    The layer still runs on `weight + B @ A`. But peft's forward registers that sum as a parametrization on
    each call, which the compiler cannot trace. It also saves the sum for the backward pass, which is a second
    copy of every expert that FSDP does not shard. Here the sum is recomputed instead.
    """
    for wrapper in _wrappers(model):
        forward = _checkpointed_forward if wrapper.num_experts > 1 else _forward
        wrapper.forward = MethodType(forward, wrapper)  # unlike a closure, it is rebound by a deep copy


def disable_expert_recomputation(block: nn.Module) -> None:
    """Turn off the recomputation of the experts' LoRA-adapted weights in the block's backward pass.

    Use it under activation checkpointing, which recomputes the entire block anyway.
    """
    for wrapper in _wrappers(block):
        wrapper.forward = MethodType(_forward, wrapper)


def adapted_parameters(module: nn.Module) -> list[Tensor]:
    """Return the parameters that peft adapts through `target_parameters`: stacked experts and routers."""
    return [wrapper.get_param() for wrapper in _wrappers(module)]


@contextmanager
def merge_expert_adapters(module: nn.Module, in_place: bool, max_bytes: float) -> Iterator[None]:
    """Add the experts' LoRA adapters to their weights once, for many forward passes without gradients.

    Each pass would otherwise compute the same sums, which triples the memory traffic of a decode step. Use
    `in_place` only on a copy of the model. Without it the sums are stored beside the weights, and nothing is
    merged if they need more than `max_bytes`.
    """
    wrappers = [wrapper for wrapper in _wrappers(module) if wrapper.num_experts > 1]
    if not in_place and sum(wrapper.get_param().nbytes for wrapper in wrappers) > max_bytes:
        wrappers = []
    with ExitStack() as undo:
        for wrapper in wrappers:
            with torch.no_grad():
                weight, merged = wrapper.get_param(), _adapted_weight(wrapper)
                if in_place:
                    weight.copy_(merged)
                else:
                    undo.callback(setattr, weight, "data", weight.data)
                    weight.data = merged
                del merged
            undo.callback(setattr, wrapper, "_disable_adapters", False)
            wrapper._disable_adapters = True
        yield


def _wrappers(module: nn.Module) -> Iterator[Any]:
    return filter(_is_wrapper, module.modules())


def _is_wrapper(module: nn.Module) -> bool:
    """Recognise peft's `ParamWrapper` without importing peft, which is slow."""
    return hasattr(module, "parameter_name")


def _forward(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    if wrapper.disable_adapters:
        return wrapper.base_layer(*args, **kwargs)
    return _run_adapted(wrapper, *args, **kwargs)


def _checkpointed_forward(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    if wrapper.disable_adapters or not torch.is_grad_enabled():
        return _forward(wrapper, *args, **kwargs)
    run = partial(_run_adapted, wrapper, **kwargs)
    return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)


def _run_adapted(layer: Any, *args: Any, **kwargs: Any) -> Any:
    weights = {}
    while _is_wrapper(layer):  # peft nests one for each parameter
        weights[layer.parameter_name] = _adapted_weight(layer)
        layer = layer.base_layer
    return torch.func.functional_call(layer, weights, args, kwargs, tie_weights=False)


def _adapted_weight(wrapper: Any) -> Tensor:
    """Return `weight + B @ A` for a peft `ParamWrapper`.

    For stacked experts this is one `baddbmm`, where peft's `get_delta_weight` would allocate a second tensor.
    """
    weight, experts = wrapper.get_param(), wrapper.num_experts
    if experts == 1:
        return weight + wrapper.get_delta_weight("default")
    down = wrapper.lora_A["default"].weight.unflatten(0, (experts, -1))  # [experts, rank, in]
    up = wrapper.lora_B["default"].weight.unflatten(1, (-1, experts)).permute(2, 0, 1)  # [experts, out, rank]
    left, right = (up, down) if wrapper._did_swap_in_out_features else (down.mT, up.mT)
    scale = wrapper.scaling["default"]
    return torch.baddbmm(weight, left.to(weight.dtype), right.to(weight.dtype), alpha=scale)
