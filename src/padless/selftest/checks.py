"""What a check is, and how near to the oracle is near enough."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

Measurements = dict[str, Any]
Section = Iterator[tuple[str, Callable[[], Measurements]]]  # checks by name
Tensors = dict[str, Tensor]

FP32_ERROR = 2e-4
TIMES_THE_STOCK_ERROR = 3


class CheckFailed(Exception):
    pass


class CheckSkipped(Exception):
    """The check does not apply to this device."""


def compare_with_oracle(
    actual: Tensors, oracle: Callable[[Any], Tensors], model: Any, dtype: torch.dtype
) -> Measurements:
    return compare_tensors(actual, *reference_and_tolerance(oracle, model, dtype))


def reference_and_tolerance(
    oracle: Callable[[Any], Tensors], model: Any, dtype: torch.dtype
) -> tuple[Tensors, float]:
    """The truth is the oracle on the CPU in fp32. In bf16, the oracle's own error there sets the limit."""
    expected, limit = oracle(model), FP32_ERROR
    if dtype != torch.float32:
        rounded = copy.deepcopy(model)
        for parameter in rounded.parameters():  # and not the buffers, which hold the rotary frequencies
            parameter.data = parameter.data.to(dtype)
        limit += TIMES_THE_STOCK_ERROR * _worst(oracle(rounded), expected)[0]
    return expected, limit


def compare_tensors(actual: Tensors, expected: Tensors, limit: float) -> Measurements:
    error, name = _worst(actual, expected)
    if not error <= limit:
        raise CheckFailed(f"{name} is {error:.2g} off the oracle's, where rounding explains {limit:.2g}")
    return {"error": error, "limit": limit}


def gradients(loss: Tensor, model: Any) -> Tensors:
    parameters = dict(model.named_parameters())
    return dict(zip(parameters, torch.autograd.grad(loss, list(parameters.values()))))


def _worst(actual: Tensors, expected: Tensors) -> tuple[float, str]:
    """The largest relative error of any tensor. One that is all but zero is measured against the others."""
    floor = 0.01 * max(float(tensor.norm()) for tensor in expected.values())
    errors = {
        name: (actual[name].cpu().float() - tensor.float()).norm() / (tensor.float().norm() + floor)
        for name, tensor in expected.items()
    }
    return max((float(error.nan_to_num(torch.inf)), name) for name, error in errors.items())
