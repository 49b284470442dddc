"""Linear layers in fp32 on a CPU, with fewer passes over the weights. docs/benchmarks.md has the gains."""

from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FEW_ROWS = 128


def use_cpu_layers(model: nn.Module) -> None:
    """On another device, the layers go on as they did."""
    # Bound methods, not partials: `torch.compile` would compile again for each of those.
    for part in model.modules():
        if type(part) is nn.Linear:
            vars(part)["forward"] = MethodType(_linear, part)


def _linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    weight, bias = layer.weight, layer.bias
    if not weight.is_cpu or weight.dtype != torch.float32 or torch.compiler.is_compiling():
        return F.linear(inputs, weight, bias)
    if weight.requires_grad and torch.is_grad_enabled():
        product = _Product.apply(inputs.flatten(0, -2), weight)
    elif inputs.numel() <= FEW_ROWS * layer.in_features:
        # With few rows, BLAS computes `W x^T` far faster than torch's usual `x W^T`.
        product = torch.mm(weight, inputs.flatten(0, -2).T).T.contiguous()
    else:
        return F.linear(inputs, weight, bias)
    return (product if bias is None else product + bias).view(*inputs.shape[:-1], layer.out_features)


class _Product(torch.autograd.Function):
    """Adds a microbatch's gradient straight to the update's sum."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.weight = weight  # the parameter itself, which a gradient checkpoint would swap for an alias
        return torch.mm(rows, weight.T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (rows,) = ctx.saved_tensors
        of_rows = gradient @ ctx.weight if ctx.needs_input_grad[0] else None
        # None in an update's first microbatch, and under FSDP, which takes each gradient away to reduce it.
        if (total := ctx.weight.grad) is None:
            return of_rows, gradient.T @ rows
        total.addmm_(gradient.T, rows)
        return of_rows, None
