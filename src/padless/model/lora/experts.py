"""The forward pass of LoRA on bare parameters: the stacked experts of a mixture, or its router.

The layer runs on `weight + B @ A`, as it does under peft. But peft's forward registers that sum as a
parametrization on each call, which the compiler cannot trace. It also saves the sum for the backward pass,
which is a second copy of every expert that FSDP does not shard. Here the sum is recomputed instead.
"""

from collections.abc import Iterator
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def replace_parameter_adapter_forward(model: nn.Module) -> None:
    """Give each of peft's parameter wrappers in the model the forward pass of this module."""
    for wrapper in _wrappers(model):
        forward = _checkpointed_forward if wrapper.num_experts > 1 else _forward
        wrapper.forward = MethodType(forward, wrapper)  # unlike a closure, it is rebound by a deep copy


def disable_expert_recomputation(block: nn.Module) -> None:
    """Stop recomputing the experts' adapted weights, in a block that is recomputed as a whole anyway."""
    for wrapper in _wrappers(block):
        wrapper.forward = MethodType(_forward, wrapper)


def adapted_parameters(module: nn.Module) -> list[Tensor]:
    """Return the bare parameters in `module` that have an adapter."""
    return [wrapper.get_param() for wrapper in _wrappers(module)]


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
    """Return `weight + B @ A` in one batched matmul.

    `get_delta_weight` would allocate a second such tensor.
    """
    weight, experts = wrapper.get_param(), wrapper.num_experts
    if experts == 1:
        return weight + wrapper.get_delta_weight("default")
    down = wrapper.lora_A["default"].weight.unflatten(0, (experts, -1))  # [experts, rank, in]
    up = wrapper.lora_B["default"].weight.unflatten(1, (-1, experts)).permute(2, 0, 1)  # [experts, out, rank]
    left, right = (up, down) if wrapper._did_swap_in_out_features else (down.mT, up.mT)
    return torch.baddbmm(
        weight, left.to(weight.dtype), right.to(weight.dtype), alpha=wrapper.scaling["default"]
    )
