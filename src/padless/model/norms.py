"""RMSNorm in a few passes over its input, keeping nothing else of that size for backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def rms_norm(states: Tensor, weight: Tensor, eps: float) -> Tensor:
    if states.is_cpu and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        return _RMSNorm.apply(states, weight, eps)
    return F.rms_norm(states, weight.shape, weight, eps)


class _RMSNorm(torch.autograd.Function):
    """On a CPU torch has no fused backward for RMSNorm, but LayerNorm's differs from it by one term."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, eps: float) -> Tensor:
        lengths = torch.linalg.vector_norm(states, dim=-1, keepdim=True, dtype=torch.float32)
        scale = (lengths.square() / len(weight) + eps).rsqrt()  # [..., 1]
        ctx.save_for_backward(states, weight, scale)
        return (states * scale).mul_(weight).to(states.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        states, weight, scale = (tensor.float() for tensor in ctx.saved_tensors)
        gradient, width = gradient.float().contiguous(), len(weight)
        wanted = [True, ctx.needs_input_grad[1], False]
        of_states, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, states, [width], torch.zeros_like(scale), scale, weight, None, wanted
        )
        # LayerNorm centres its input, so its kernel took the mean out of the gradient.
        of_states += (gradient @ weight)[..., None] * scale / width
        return of_states, of_weight, None
