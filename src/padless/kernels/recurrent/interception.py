"""Hands a model's convolutions and scans to the `RecurrenceFn` that a forward pass names.

Transformers has no interface for these, as it has for attention: its layers call functions of their modelling
file. Those are wrapped, and go straight on to the stock ones except inside a block that was given a recurrer.
"""

import inspect
import sys
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from padless.kernels.attention import Unsupported
from padless.kernels.block_forward import BlockRun, current_run, set_context_var
from padless.kernels.opaque_op import call_eagerly
from padless.kernels.recurrent.recurrences import (
    Convolution,
    DeltaRule,
    Mamba2Scan,
    Recurrence,
    RecurrenceFn,
    plain_function,
    to_plain_torch,
)

# On a GPU the first are the model's own functions, which use the kernel packages that are installed.
FAST_KERNELS, PLAIN_TORCH = "recurrent kernels", "recurrences in plain torch"
CONVOLUTION, DELTA_RULE = "causal_conv1d_fn", "torch_chunk_gated_delta_rule"
MAMBA2_SCAN, MAMBA2_MIXER = "mamba2_chunk_scan", "mamba2_split_conv1d_scan_combined"


class RecurrenceBackend(NamedTuple):
    """The value of a block's `RECURRENCE` keyword."""

    recur: RecurrenceFn
    kernels: str


_stock: dict[Callable[..., Any], Callable[..., Any]] = {}  # by wrapper


def intercept_recurrences(model: nn.Module) -> bool:
    """Whether the model's code has any."""
    files = {sys.modules[type(part).__module__] for part in model.modules()}
    found = [(file, name) for file in files for name in _HANDLERS if name in vars(file)]
    for file, name in found:
        if getattr(file, name) not in _stock:
            setattr(file, name, _wrapped(file, name))
    return bool(found)


def _wrapped(file: ModuleType, name: str) -> Callable[..., Any]:
    stock, file_name = getattr(file, name), file.__name__
    parameters = tuple(inspect.signature(_HANDLERS[name]).parameters)[2:]  # those of the stock function

    @wraps(stock, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            named = {key: value for key, value in kwargs.items() if key in parameters}
            return _as_an_operator(file_name, name, dict(zip(parameters, args)) | named)
        if (run := current_run.get()) and run.recurring:
            return _HANDLERS[name](run, file, *args, **kwargs)
        first = next(each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
        return (plain_function(stock) if _is_fp32_on_a_gpu(first) else stock)(*args, **kwargs)

    _stock[wrapper] = stock
    return wrapper


def _as_an_operator(file: str, name: str, arguments: dict[str, Any]) -> Any:
    """In a block that is being compiled. It has no cache, so it never asks for a last state."""
    if name == MAMBA2_MIXER:
        return _fused_mixer()
    tensors = {key: value for key, value in arguments.items() if isinstance(value, Tensor)}
    constants = {key: value for key, value in arguments.items() if key not in tensors}
    if name == CONVOLUTION:  # in memory its channels come last
        tensors["hidden_states"] = tensors["hidden_states"].mT
    like = tensors["value" if name == DELTA_RULE else "hidden_states"]
    (output,) = call_eagerly(
        _call, None, list(tensors.values()), [like], file, name, list(tensors), constants
    )
    return output.mT if name == CONVOLUTION else (output, None) if name == DELTA_RULE else output


def _call(
    _: None, inputs: list[Tensor], file: str, name: str, keys: list[str], constants: dict[str, Any]
) -> list[Tensor]:
    wrapper, arguments = getattr(sys.modules[file], name), dict(zip(keys, inputs)) | constants
    if name == CONVOLUTION:
        return [wrapper(arguments.pop("hidden_states").mT, **arguments).mT]
    return [wrapper(**arguments)[0] if name == DELTA_RULE else wrapper(**arguments)]


def _hand_over(run: BlockRun, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
    run.recurrences += 1
    if run.recurring.kernels == PLAIN_TORCH or _is_fp32_on_a_gpu(inputs[0]):
        recurrence = to_plain_torch(recurrence)
    with set_context_var(
        current_run, None
    ):  # another library's patch of a stock function may call the wrapper
        return run.recurring.recur((run.block.padless_number, "state", run.recurrences), recurrence, inputs)


def _is_fp32_on_a_gpu(tensor: Tensor) -> bool:
    """Triton's kernels would round that to TF32, and the self-check, which runs in fp32, would fail."""
    return tensor.is_cuda and tensor.dtype == torch.float32


def _stock_functions(file: ModuleType, *names: str) -> list[Any]:
    return [_stock.get(function, function) for function in (getattr(file, name) for name in names)]


def _convolution(
    run: BlockRun,
    file: ModuleType,
    hidden_states: Tensor,  # [1, channels, T]
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    if dilation != 1:
        raise Unsupported("its convolutions are dilated")
    whole, one = _stock_functions(file, CONVOLUTION, "causal_conv1d_update")
    return _hand_over(run, Convolution(whole, one, weight, bias, activation), hidden_states.mT).mT


def _delta_rule(
    run: BlockRun,
    file: ModuleType,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    whole, one = _stock_functions(file, DELTA_RULE, "torch_recurrent_gated_delta_rule")
    return _hand_over(run, DeltaRule(whole, one, use_qk_l2norm_in_kernel), query, key, value, g, beta), None


def _mamba2_scan(
    run: BlockRun,
    file: ModuleType,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor,
    dt_bias: Tensor,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
    **_: Any,
) -> Tensor:
    # Here, not in the scan: padding needs a time step of zero, which a lower limit would raise.
    dt = dt.float() + dt_bias.float()
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    whole, one = _stock_functions(file, MAMBA2_SCAN, "mamba2_selective_state_update")
    return _hand_over(run, Mamba2Scan(whole, one, A, D, chunk_size), hidden_states, dt, B, C)


def _fused_mixer(*_: Any, **__: Any) -> None:
    """One kernel for the whole layer would pass the others by. Given None, the layer calls them."""


_HANDLERS: dict[str, Callable[..., Any]] = {
    CONVOLUTION: _convolution,
    DELTA_RULE: _delta_rule,
    MAMBA2_SCAN: _mamba2_scan,
    MAMBA2_MIXER: _fused_mixer,
}
