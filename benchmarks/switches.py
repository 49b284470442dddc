"""Switches that each turn one CPU fast path off in this process. Call them before the model is built."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from harness import patch
from torch import Tensor

from padless.engines.local import reordered_weights
from padless.kernels.cpu import flash_attention, linear, matmul
from padless.launch import process


def disable_inplace_linear_gradients() -> None:
    """Make each linear layer return its weight gradient to autograd, and not add it to `weight.grad`."""
    backward = linear._AccumulatingLinear.backward

    def backward_without_accumulation(ctx: Any, grad_output: Tensor) -> Any:
        ctx.weight = ctx.weight.detach()  # whose `.grad` is None
        return backward(ctx, grad_output)

    patch(linear._AccumulatingLinear, "backward", staticmethod(backward_without_accumulation))


SWITCHES: dict[str, Callable[[], None]] = {
    "nothing": lambda: None,
    "linear_gradients": disable_inplace_linear_gradients,
    # The transposed matmuls of a decode step.
    "thin_products": partial(patch, linear, "FEW_ROWS", 0),
    # oneDNN in place of MKL, for large fp32 matmuls.
    "onednn": partial(patch, matmul, "onednn_is_chosen", lambda: False),
    # oneDNN for the backward pass of large unmasked attention blocks.
    "rectangles": partial(patch, flash_attention, "MIN_ONEDNN_SCORES", sys.maxsize),
    # The splitting of large causal attention blocks.
    "triangles": partial(patch, flash_attention, "LARGEST_TRIANGLE", sys.maxsize),
    # Decoding from copies of the weights in oneDNN's memory layout.
    "reordered": partial(patch, reordered_weights, "STEPS_TO_REPAY", sys.maxsize),
    # The malloc settings that keep the pages of freed tensors in the process.
    "mallopt": partial(patch, process, "_keep_freed_pages", lambda: None),
}
