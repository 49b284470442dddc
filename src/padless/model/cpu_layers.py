"""Linear and embedding layers on a CPU, where every pass over a weight-sized tensor is dear."""

from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from padless.model.gradients import gradient_so_far

FEW_ROWS = 128


def use_cpu_layers(model: nn.Module) -> None:
    """On another device, the layers go on as they did."""
    # Bound methods, not partials: `torch.compile` would compile again for each of those.
    for part in model.modules():
        if type(part) is nn.Linear:
            vars(part)["forward"] = MethodType(_linear, part)
        elif type(part) is nn.Embedding and not (part.max_norm or part.scale_grad_by_freq):
            vars(part)["forward"] = MethodType(_embedding, part)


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


def _embedding(layer: nn.Embedding, ids: Tensor) -> Tensor:
    if layer.weight.is_cpu and gradient_so_far(layer.weight) is not None:
        return _Lookup.apply(ids, layer.weight, layer.padding_idx)
    return F.embedding(ids, layer.weight, layer.padding_idx)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.weight = weight  # the parameter itself, which a gradient checkpoint would swap for an alias
        return torch.mm(rows, weight.T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (rows,) = ctx.saved_tensors
        of_rows = gradient @ ctx.weight if ctx.needs_input_grad[0] else None
        if (total := gradient_so_far(ctx.weight)) is None:
            return of_rows, gradient.T @ rows
        total.addmm_(gradient.T, rows)
        return of_rows, None


class _Lookup(torch.autograd.Function):
    """Touches only the rows that were looked up. Torch would build a whole table of zeros around them."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, frozen_id: int | None) -> Tensor:
        ctx.ids, ctx.total, ctx.frozen_id = ids, gradient_so_far(weight), frozen_id
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        trained = ctx.ids != (-1 if ctx.frozen_id is None else ctx.frozen_id)
        ctx.total.index_add_(0, ctx.ids[trained], gradient[trained].float())
        return None, None, None
