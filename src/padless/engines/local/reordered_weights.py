"""Copies of the weights in oneDNN's own order, for one rollout on a CPU. docs/benchmarks.md has the gain.

Given a plain weight, oneDNN reorders it for each product, which in a decode step is a third of the work.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from padless.kernels.cpu import matmul

STEPS_TO_REPAY = 8  # the copies cost about what so many steps gain, so a shorter rollout makes none
ROWS = 16  # that oneDNN chooses an order for. It serves other numbers too


class ReorderedWeights:
    """Only of trained weights: in the update their gradients take as much memory as the copies do now."""

    def __init__(self, model: nn.Module, budget: float) -> None:  # bytes
        self._model, self._budget, self._steps = model, budget, 0
        self._forwards: dict[nn.Linear, Callable[[Tensor], Tensor]] = {}

    @contextmanager
    def for_a_step(self) -> Iterator[None]:
        if self._steps == STEPS_TO_REPAY:
            self._copy()
        self._steps += 1
        before = {layer: layer.forward for layer in self._forwards}
        try:
            for layer, forward in self._forwards.items():
                vars(layer)["forward"] = forward
            yield
        finally:
            for layer, forward in before.items():
                vars(layer)["forward"] = forward

    def _copy(self) -> None:
        for layer in self._model.modules():
            if type(layer) is not nn.Linear or not layer.weight.requires_grad:
                continue
            if layer.weight.nbytes <= self._budget and matmul.suits_onednn(layer.weight) and is_exact():
                self._forwards[layer] = _reordered(layer.weight, layer.bias)
                self._budget -= layer.weight.nbytes


@cache
def is_exact() -> bool:
    """The operators are private to torch."""
    generator = torch.Generator().manual_seed(0)
    rows, weight, bias = torch.randn(3, 96, 96, generator=generator, dtype=torch.float32, device="cpu")
    try:
        actual = _reordered(weight, bias[0])(rows.T[None])
        return torch.allclose(actual, F.linear(rows.T, weight, bias[0]), rtol=0, atol=2e-4)
    except (AttributeError, RuntimeError):  # a build without them, or other signatures
        return False


def _reordered(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    return partial(_linear, torch.ops.mkldnn._reorder_linear_weight(weight.detach(), ROWS), bias)


def _linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    if not inputs.numel():  # an expert that no token chose
        return inputs.new_empty(*inputs.shape[:-1], len(weight))
    return matmul.onednn_linear(inputs, weight, bias)
