"""Faster linear layers for a decode step on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FEW_ROWS = 128


@contextmanager
def thin_products(module: nn.Module) -> Iterator[None]:
    """With few rows, BLAS computes `W x^T` in fp32 nearly twice as fast as torch's usual `x W^T`."""
    linears = [
        part
        for part in module.modules()
        if type(part) is nn.Linear and part.weight.is_cpu and part.weight.dtype == torch.float32
    ]
    for linear in linears:
        vars(linear)["forward"] = partial(_forward, linear.weight, linear.bias)
    try:
        yield
    finally:
        for linear in linears:
            del linear.forward


def _forward(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1])
    if len(rows) > FEW_ROWS:
        return F.linear(inputs, weight, bias)
    product = (weight @ rows.T).T.contiguous()
    return (product if bias is None else product.add_(bias)).view(*inputs.shape[:-1], len(weight))
