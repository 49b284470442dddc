"""Linear layers in fp32 on a CPU, with fewer passes over the weights. docs/benchmarks.md has the gains."""

from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from padless.kernels.cpu import matmul

FEW_ROWS = 128


def install_cpu_linear(model: nn.Module) -> None:
    # Bound methods, not partials: `torch.compile` would compile again for each of those.
    for part in model.modules():
        if type(part) is nn.Linear:
            vars(part)["forward"] = MethodType(_linear, part)


def _linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    weight, bias = layer.weight, layer.bias
    if weight.dtype != torch.float32 or torch.compiler.is_compiling():
        return F.linear(inputs, weight, bias)
    rows = inputs.reshape(-1, layer.in_features)
    if torch.is_grad_enabled() and (weight.requires_grad or inputs.requires_grad):
        product = _Product.apply(rows, weight)
    elif len(rows) <= FEW_ROWS and not matmul.suits_onednn(weight):
        # With few rows, BLAS computes `W x^T` far faster than torch's usual `x W^T`.
        product = torch.mm(weight, rows.T).T.contiguous()
    else:
        product = matmul.linear(rows, weight)
    return (product if bias is None else product + bias).view(*inputs.shape[:-1], layer.out_features)


class _Product(torch.autograd.Function):
    """Adds a microbatch's gradient straight to the update's sum."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None)
        ctx.weight = weight  # the parameter itself, which a gradient checkpoint would swap for an alias
        return matmul.linear(rows, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (rows,) = ctx.saved_tensors
        of_rows = matmul.linear(gradient, ctx.weight.T) if ctx.needs_input_grad[0] else None
        if ctx.needs_input_grad[1]:
            # None in an update's first microbatch, and under FSDP, which takes each gradient away.
            if (total := ctx.weight.grad) is None:
                return of_rows, matmul.weight_gradient(gradient, rows)
            matmul.weight_gradient(gradient, rows, total)
        return of_rows, None
