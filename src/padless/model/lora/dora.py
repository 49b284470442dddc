"""A cheaper forward pass for peft's DoRA layers. Their parameters, files and merging stay peft's.

DoRA runs a layer on `magnitude * V / ||V||`, where `V = W + scaling * B @ A` and each output's row has its
own norm, which gets no gradient. peft builds `V` and an identity matrix of the layer's width in every forward
pass. Here the norm is expanded into products with the `rank` rows of A, so nothing of W's size is allocated.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from padless.errors import UserError


def dora_layers(module: nn.Module) -> Iterator[tuple[Any, Any]]:
    """Yield each of peft's LoRA layers that uses DoRA, with the submodule whose weight is its magnitude."""
    for layer in module.modules():
        if magnitudes := layer._modules.get("lora_magnitude_vector"):
            yield layer, magnitudes["default"]  # type: ignore[index]


@torch.no_grad()
def replace_dora_forward(model: nn.Module) -> None:
    """Give new DoRA layers this module's forward pass. B must still be zero."""
    for layer, dora in dora_layers(model):
        if not layer.lora_A:
            raise UserError(
                "lora.use_dora adapts only linear layers. Move the embedding from lora.target_modules to "
                "lora.modules_to_save."
            )
        # In fp32, since peft takes this norm in the precision that the weights are stored in.
        norm = torch.linalg.vector_norm(_base_weight(dora, layer.base_layer), dim=1, dtype=torch.float32)
        dora.weight = nn.Parameter(norm.clone())
        dora.register_buffer("base_norm", norm, persistent=False)
        dora.register_buffer("cached_gain", torch.zeros_like(norm), persistent=False)
        dora.is_cached = False
        dora.forward = MethodType(_forward, dora)


def row_scales(magnitude: Tensor, base_norm: Tensor, norm: Tensor) -> Tensor:
    """Return `magnitude / norm` in fp32, for `[outputs]` tensors.

    A magnitude starts as `base_norm`. That value's rounding to bf16 is divided out, so that an untrained
    adapter changes nothing and the policy starts equal to its reference.
    """
    return magnitude.float() / _nonzero(base_norm.to(magnitude.dtype).float()) * (base_norm / _nonzero(norm))


@contextmanager
def cache_dora_norms(module: nn.Module) -> Iterator[None]:
    """Compute the norms once, for many forward passes without gradients. The weights must not change."""
    layers = list(dora_layers(module))
    try:
        for layer, dora in layers:
            with torch.no_grad():  # in place, since a CUDA graph may hold the buffer's address
                factors = layer.lora_A["default"], layer.lora_B["default"], layer.scaling["default"]
                dora.cached_gain.copy_(_gain(dora, layer.base_layer, *factors))
            dora.is_cached = True
        yield
    finally:
        for _, dora in layers:
            dora.is_cached = False


def _forward(
    dora: Any,
    inputs: Tensor,
    *,
    lora_A: Any,
    lora_B: Any,
    scaling: float,
    base_layer: Any,
    base_result: Tensor,
    **_: Any,
) -> Tensor:
    """Return what DoRA adds to `base_result`, the base layer's output."""
    gain = dora.cached_gain if dora.is_cached else _gain(dora, base_layer, lora_A, lora_B, scaling)
    delta = lora_B(lora_A(inputs)) * scaling
    unbiased = base_result if base_layer.bias is None else base_result - base_layer.bias
    return torch.addcmul(delta, unbiased + delta, gain.to(delta.dtype))


def _gain(dora: Any, base_layer: Any, lora_a: Any, lora_b: Any, scaling: float) -> Tensor:
    """Return `magnitude / ||V|| - 1` for each output. Near 0, it keeps its precision in bf16."""
    down, up = lora_a.weight.detach(), scaling * lora_b.weight.detach().float()  # [rank, in], [out, rank]
    cross = F.linear(_base_weight(dora, base_layer), down).float()  # [out, rank]
    gram = down.float() @ down.float().T  # [rank, rank]
    growth = (up * torch.addmm(cross, up, gram, beta=2)).sum(1)  # ||V||^2 - ||W||^2
    return row_scales(dora.weight, dora.base_norm, (dora.base_norm.square() + growth).abs().sqrt()) - 1


def _base_weight(dora: Any, base_layer: Any) -> Tensor:
    """Return the frozen `[outputs, inputs]` matrix. GPT-2's layers store it transposed."""
    return base_layer.weight.T if dora.fan_in_fan_out else base_layer.weight


def _nonzero(norm: Tensor) -> Tensor:
    """Replace a norm of 0 by 1. A pruned row then stays zero, where peft divides 0 by 0."""
    return norm.masked_fill(norm == 0, 1)
