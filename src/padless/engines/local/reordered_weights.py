"""Speeds up CPU decoding with copies of the linear weights in oneDNN's blocked memory layout.

Given a weight in torch's usual memory layout, oneDNN reorders it for every matmul, which is a third of a
decode step's work.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from padless.kernels.cpu import matmul

STEPS_TO_REPAY = 8  # the copies cost about what this many steps gain, so a shorter rollout makes none
ROWS = 16  # the batch size that oneDNN chooses a layout for, which works for other sizes too


class ReorderedWeights:
    """Copies of a model's linear weights in oneDNN's memory layout, of at most `budget` bytes in all.

    The copies last while one batch of episodes is generated.

    Only trainable weights are copied. Training needs as much memory for their gradients, so the run's peak
    memory does not grow.
    """

    def __init__(self, model: nn.Module, budget: float) -> None:
        self._model, self._budget, self._steps = model, budget, 0
        self._forwards: dict[nn.Linear, Callable[[Tensor], Tensor]] = {}

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Make the linear layers use their reordered weights inside the `with` block, for one decode step."""
        if self._steps == STEPS_TO_REPAY:
            self._reorder_weights()
        self._steps += 1
        originals = {layer: layer.forward for layer in self._forwards}
        try:
            for layer, forward in self._forwards.items():
                vars(layer)["forward"] = forward
            yield
        finally:
            for layer, forward in originals.items():
                vars(layer)["forward"] = forward

    def _reorder_weights(self) -> None:
        for layer in self._model.modules():
            if type(layer) is not nn.Linear or not layer.weight.requires_grad:
                continue
            if layer.weight.nbytes <= self._budget and matmul.suits_onednn(layer.weight) and is_exact():
                self._forwards[layer] = _reordered(layer.weight, layer.bias)
                self._budget -= layer.weight.nbytes


@cache
def is_exact() -> bool:
    """Return whether torch's private oneDNN operators exist and agree with `F.linear`."""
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
