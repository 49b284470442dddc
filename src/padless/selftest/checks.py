"""The types that the self-test's checks share, and their comparison with the reference implementation."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from padless.kernels.kernel_checks import error_floor, relative_error

Measurements = dict[str, Any]  # what a check that passes reports
Section = Iterator[tuple[str, Callable[[], Measurements]]]  # yields (name, check)
Tensors = dict[str, Tensor]

FP32_TOLERANCE = 2e-4
ROUNDING_ERROR_FACTOR = 3  # in bf16, allow this many times the error of the unmodified model


class CheckFailed(Exception):
    """A check found a wrong result. The message says what was wrong."""


class CheckSkipped(Exception):
    """A check does not apply to this machine. The message says what it needs."""


def compare_with_oracle(
    actual: Tensors, oracle: Callable[[Any], Tensors], model: Any, dtype: torch.dtype
) -> Measurements:
    """Raise `CheckFailed` unless `actual` equals `oracle(model)` up to rounding in `dtype`.

    `oracle` is a function that computes the expected tensors with the reference implementation.
    """
    return compare_tensors(actual, *reference_and_tolerance(oracle, model, dtype))


def reference_and_tolerance(
    oracle: Callable[[Any], Tensors], model: Any, dtype: torch.dtype
) -> tuple[Tensors, float]:
    """Return the expected tensors, `oracle(model)`, and the relative error to allow in `dtype`.

    `oracle` runs the reference implementation, in fp32 on the CPU. For bf16, the tolerance is a multiple of
    the error that the reference itself makes with bf16 weights.
    """
    expected, limit = oracle(model), FP32_TOLERANCE
    if dtype != torch.float32:
        rounded = copy.deepcopy(model)
        for parameter in rounded.parameters():  # buffers, such as the rotary frequencies, stay in fp32
            parameter.data = parameter.data.to(dtype)
        limit += ROUNDING_ERROR_FACTOR * _largest_error(oracle(rounded), expected)[0]
    return expected, limit


def compare_tensors(actual: Tensors, expected: Tensors, limit: float) -> Measurements:
    """Return the largest relative error of any tensor, or raise `CheckFailed` if it exceeds `limit`."""
    return require_small_error(*_largest_error(actual, expected), limit)


def require_small_error(error: float, name: str, limit: float) -> Measurements:
    """Raise `CheckFailed` if the relative error of `name` exceeds `limit` or is NaN."""
    if not error <= limit:
        raise CheckFailed(
            f"{name} has a relative error of {error:.2g} against the reference, over the limit of {limit:.2g}"
        )
    return {"error": error, "limit": limit}


def gradients(loss: Tensor, model: Any) -> Tensors:
    """Return the loss's gradient for each of the model's parameters, by name."""
    parameters = dict(model.named_parameters())
    return dict(zip(parameters, torch.autograd.grad(loss, list(parameters.values()))))


def _largest_error(actual: Tensors, expected: Tensors) -> tuple[float, str]:
    """Return the largest relative error of any tensor, and that tensor's name."""
    floor = error_floor(tensor.float() for tensor in expected.values())  # the oracle's may be fp64
    return max(
        (relative_error(actual[name].cpu().float(), tensor.float(), floor), name)
        for name, tensor in expected.items()
    )
