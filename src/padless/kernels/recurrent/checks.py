"""Checks the kernels of recurrent layers (causal convolutions and scans) against reference formulas.

The kernels run on the run's device and in its dtype. The formulas run one token at a time, on the CPU in
fp32. Prefix sharing needs more of a kernel than the unmodified layer does: the kernel must start from a given
recurrent state, return that state's gradient, and accept a gradient for its final state.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from padless.kernels.kernel_checks import random_tensors, require_close
from padless.kernels.recurrent.interception import PLAIN_TORCH
from padless.kernels.recurrent.recurrences import (
    Convolution,
    DeltaRule,
    Mamba2Scan,
    RecurrenceInputs,
    RecurrentLayer,
    to_plain_torch,
)

ROWS, CHANNELS = 2, 64
PROBE_LENGTH = {"cpu": 37, "cuda": 299}  # longer than any kernel's chunk, and a multiple of none
Weights = dict[str, Tensor]  # a recurrence's trained fields, by name
# For each scan, the import name and the pip name of the package that has its GPU kernel.
PACKAGES: dict[type, tuple[str, str]] = {
    DeltaRule: ("fla", "flash-linear-attention"),
    Mamba2Scan: ("mamba_ssm", "mamba-ssm"),
}


def missing_package(layers: Iterable[RecurrentLayer]) -> str | None:
    """Return the name of a missing package with faster kernels for these recurrent layers, or None."""
    for layer in layers:
        if type(layer.recurrence) in PACKAGES:
            module, package = PACKAGES[type(layer.recurrence)]
            if not find_spec(module):
                return package
    return None


def check_recurrences(
    kernels: str, layers: Iterable[RecurrentLayer], device: torch.device, dtype: torch.dtype
) -> float:
    """Check each distinct kind of recurrent layer, run with `kernels`, against its reference formula.

    Returns the largest relative error, or raises `Unsupported`.
    """
    kinds = distinct_layers(layers)
    lengths = (1, PROBE_LENGTH[device.type])
    return max(_check_layer(kernels, layer, length, device, dtype) for layer in kinds for length in lengths)


def distinct_layers(layers: Iterable[RecurrentLayer]) -> list[RecurrentLayer]:
    """Return the recurrent layers without duplicates: one of each type (such as Mamba-2) and shape."""
    kinds = {(type(layer.recurrence), layer.input_shapes, layer.state_shape): layer for layer in layers}
    return list(kinds.values())


@torch.enable_grad()
def _check_layer(
    kernels: str, layer: RecurrentLayer, length: int, device: torch.device, dtype: torch.dtype
) -> float:
    """Compare a recurrent layer's output, final state and gradients with a reference formula's.

    The input is `length` random tokens.
    """
    recurrence: Any = to_plain_torch(layer.recurrence) if kernels == PLAIN_TORCH else layer.recurrence
    inputs, weights, formula = probe_case(layer, length, dtype)
    # `random_tensors` always starts from the same seed. Its first values are discarded here and below, so
    # that these tensors differ from the inputs.
    state = random_tensors((3, ROWS, *replace(recurrence, **weights).state_shape(inputs)))[0][2]
    given = [state.to(layer.state_dtype(dtype)), *inputs, *weights.values()]

    def unpack(tensors: list[Tensor]) -> tuple[Any, RecurrenceInputs, Tensor]:
        trained = dict(zip(weights, tensors[1 + len(inputs) :]))
        return replace(recurrence, **trained), tuple(tensors[1 : 1 + len(inputs)]), tensors[0]

    kernel_inputs = [tensor.to(device, copy=True).requires_grad_() for tensor in given]
    formula_inputs = [tensor.to(torch.float32, copy=True).requires_grad_() for tensor in given]
    kernel, *arguments = unpack(kernel_inputs)
    actual = kernel(*arguments)
    (settings, tokens, state), outputs = unpack(formula_inputs), []
    for token in zip(*(tensor.unbind(1) for tensor in tokens)):
        output, state = formula(settings, state, *token)
        outputs.append(output)
    expected = torch.stack(outputs, dim=1), state

    grad_outputs = random_tensors((7,), *(result.shape for result in expected))[1:]
    for results in (actual, expected):
        terms = [(x.float() * grad.to(x.device)).sum() for x, grad in zip(results, grad_outputs)]
        torch.stack(terms).sum().backward()
    names = ["output", "last state", "first state's gradient", *("gradient" for _ in given[1:])]
    gradients = [
        [torch.zeros_like(x) if x.grad is None else x.grad for x in side]
        for side in (kernel_inputs, formula_inputs)
    ]
    compared = zip(names, (*actual, *gradients[0]), (*expected, *gradients[1]), strict=True)
    return max(require_close(name, got.detach(), wanted.detach(), dtype) for name, got, wanted in compared)


def probe_case(
    layer: RecurrentLayer, length: int, dtype: torch.dtype
) -> tuple[RecurrenceInputs, Weights, Callable[..., Any]]:
    """Return `(inputs, weights, reference formula)` for testing a small version of a recurrent layer.

    The inputs are random, in the dtypes that a model passes. Their decay rates are small, so that the layer's
    initial state still affects the last of the `length` tokens. The reference formula maps `(recurrence,
    state, *one token's inputs)` to the output and the next state.
    """
    recurrence, rows = layer.recurrence, (ROWS, length)
    if isinstance(recurrence, Convolution):
        x, weight, bias = random_tensors((*rows, CHANNELS), (CHANNELS, recurrence.history + 1), (CHANNELS,))
        biases = {} if recurrence.bias is None else {"bias": bias.to(dtype)}
        return (x.to(dtype),), {"weight": weight.to(dtype)} | biases, _convolution_formula
    if isinstance(recurrence, DeltaRule):
        (groups, key_dim), _, (heads, value_dim), *_ = layer.input_shapes
        keys, values = (*rows, min(groups, 2), key_dim), (*rows, heads // groups * min(groups, 2))
        query, key, value, decay, beta = random_tensors(keys, keys, (*values, value_dim), values, values)
        query, key, value, beta = (x.to(dtype) for x in (query, key * key_dim**-0.5, value, beta.sigmoid()))
        return (query, key, value, -decay.abs() / length, beta), {}, _delta_rule_formula
    (_, head_dim), _, (groups, state_dim), _ = layer.input_shapes
    heads, shared = 4, (*rows, min(groups, 2), state_dim)
    x, dt, B, C, A, D = random_tensors(
        (*rows, heads, head_dim), (*rows, heads), shared, shared, (heads,), (heads,)
    )
    inputs = x.to(dtype), dt.abs() * length**-0.5, B.to(dtype), C.to(dtype)
    return inputs, {"A": -A.abs() * length**-0.5, "D": D.to(dtype)}, _mamba2_formula


def _convolution_formula(layer: Any, state: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    from transformers.activations import ACT2FN

    window = torch.cat([state, x[:, None]], dim=1)  # [n, history + 1, channels]
    output = (window * layer.weight.T).sum(1) + (0 if layer.bias is None else layer.bias)
    return ACT2FN[layer.activation or "linear"](output), window[:, 1:]


def _delta_rule_formula(
    layer: Any, state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    if layer.normalizes:
        query, key = F.normalize(query, dim=-1), F.normalize(key, dim=-1)
    query, key = (_repeat_for_heads(x, value)[:, :, None] for x in (query, key))  # [n, heads, 1, key dim]
    state = state * decay.exp()[..., None, None]
    state = state + key.mT * (value[:, :, None] - key @ state) * beta[..., None, None]
    return (query @ state)[:, :, 0] * key.shape[-1] ** -0.5, state


def _mamba2_formula(
    layer: Any, state: Tensor, x: Tensor, dt: Tensor, B: Tensor, C: Tensor
) -> tuple[Tensor, Tensor]:
    B, C = (_repeat_for_heads(grouped, x)[:, :, None] for grouped in (B, C))  # [n, heads, 1, state dim]
    state = state * (dt * layer.A).exp()[..., None, None] + (dt[..., None] * x)[..., None] * B
    return (state * C).sum(-1) + layer.D[:, None] * x, state


def _repeat_for_heads(grouped: Tensor, like: Tensor) -> Tensor:
    return grouped.repeat_interleave(like.shape[1] // grouped.shape[1], dim=1)
