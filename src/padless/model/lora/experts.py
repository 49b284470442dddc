"""The forward pass of a layer whose parameters have adapters: a mixture's stacked experts, or its router.

The layer runs on `weight + B @ A`, as under peft. peft's own forward registers that sum as a parametrization
on each call, which the compiler cannot trace. It also keeps the sum for the backward pass: a second copy of
every expert in the model, which FSDP does not shard.
"""

from collections.abc import Iterator
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def replace_parameter_adapter_forward(model: nn.Module) -> None:
    for wrapper in _wrappers(model):
        # A deep copy binds a method anew.
        vars(wrapper).update(forward=MethodType(_forward, wrapper), recomputes=wrapper.num_experts > 1)


def disable_expert_recomputation(block: nn.Module) -> None:
    """For a block under gradient checkpointing, which keeps nothing anyway."""
    for wrapper in _wrappers(block):
        wrapper.recomputes = False


def adapted_parameters(module: nn.Module) -> list[Tensor]:
    return [wrapper.get_param() for wrapper in _wrappers(module)]


def _wrappers(module: nn.Module) -> Iterator[Any]:
    return filter(_is_wrapper, module.modules())


def _is_wrapper(module: nn.Module) -> bool:
    """peft's `ParamWrapper`, known without importing peft, which is slow."""
    return hasattr(module, "parameter_name")


def _forward(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    if wrapper.disable_adapters:
        return wrapper.base_layer(*args, **kwargs)
    run = partial(_run_adapted, wrapper, **kwargs)
    if wrapper.recomputes and torch.is_grad_enabled():
        return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)
    return run(*args)


def _run_adapted(layer: Any, *args: Any, **kwargs: Any) -> Any:
    weights = {}
    while _is_wrapper(layer):  # peft nests one for each parameter
        weights[layer.parameter_name] = _adapted_weight(layer)
        layer = layer.base_layer
    return torch.func.functional_call(layer, weights, args, kwargs, tie_weights=False)


def _adapted_weight(wrapper: Any) -> Tensor:
    """In one product, since `get_delta_weight` would make another tensor of the experts' size."""
    weight, experts = wrapper.get_param(), wrapper.num_experts
    if experts == 1:
        return weight + wrapper.get_delta_weight("default")
    down = wrapper.lora_A["default"].weight.unflatten(0, (experts, -1))  # [experts, rank, in]
    up = wrapper.lora_B["default"].weight.unflatten(1, (-1, experts)).permute(2, 0, 1)  # [experts, out, rank]
    left, right = (up, down) if wrapper._did_swap_in_out_features else (down.mT, up.mT)
    return torch.baddbmm(
        weight, left.to(weight.dtype), right.to(weight.dtype), alpha=wrapper.scaling["default"]
    )
