"""A faster `forward` for fp32 linear layers on a CPU, which reads and writes weight-sized tensors less often.

The parameters are left as they are, so checkpoints, FSDP and LoRA are not affected.
"""

from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from padless.kernels.cpu import matmul

FEW_ROWS = 128  # up to this many, as in a decode step, BLAS computes `W x^T` far faster than `x W^T`


def install_cpu_linear(model: nn.Module) -> None:
    """Give every `nn.Linear` in the model (but no subclass) a `forward` that is faster on a CPU in fp32."""
    # Bound methods, not partials: `torch.compile` would compile again for each partial.
    for module in model.modules():
        if type(module) is nn.Linear:
            vars(module)["forward"] = MethodType(_linear_forward, module)


def _linear_forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    weight, bias = layer.weight, layer.bias
    if weight.dtype != torch.float32 or torch.compiler.is_compiling():
        return F.linear(inputs, weight, bias)
    rows = inputs.reshape(-1, layer.in_features)
    if torch.is_grad_enabled() and (weight.requires_grad or inputs.requires_grad):
        output = _AccumulatingLinear.apply(rows, weight)
    elif len(rows) <= FEW_ROWS and not matmul.suits_onednn(weight):
        output = torch.mm(weight, rows.T).T.contiguous()
    else:
        output = matmul.linear(rows, weight)
    return (output if bias is None else output + bias).view(*inputs.shape[:-1], layer.out_features)


class _AccumulatingLinear(torch.autograd.Function):
    """A linear layer whose backward adds the weight's gradient straight into `weight.grad`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None)
        ctx.weight = weight  # the parameter itself, which gradient checkpointing would swap for an alias
        return matmul.linear(rows, weight)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (rows,) = ctx.saved_tensors
        grad_rows = matmul.linear(grad_output, ctx.weight.T) if ctx.needs_input_grad[0] else None
        if ctx.needs_input_grad[1]:
            # There is no `weight.grad` to add to in an update's first microbatch, or under FSDP, which moves
            # each gradient into its own shard.
            if ctx.weight.grad is None:
                return grad_rows, matmul.weight_gradient(grad_output, rows)
            matmul.weight_gradient(grad_output, rows, ctx.weight.grad)
        return grad_rows, None
