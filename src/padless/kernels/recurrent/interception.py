"""Redirects a model's convolutions and scans to the `RecurrenceFn` of the current forward pass.

transformers has no interface for these, as it has for attention: its layers call functions of their modelling
module. So those functions are wrapped. A wrapper calls the original, except inside a block that was given a
`RecurrenceBackend`.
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

# The two choices of kernels. On a GPU the fast ones are the model's own functions, with any kernel package.
FAST_KERNELS, PLAIN_TORCH = "recurrent kernels", "recurrences in plain torch"
# The names of the wrapped functions in transformers' modelling modules.
CONVOLUTION, DELTA_RULE = "causal_conv1d_fn", "torch_chunk_gated_delta_rule"
MAMBA2_SCAN, MAMBA2_MIXER = "mamba2_chunk_scan", "mamba2_split_conv1d_scan_combined"


class RecurrenceBackend(NamedTuple):
    """How one forward pass runs its convolutions and scans. Blocks receive it under `RECURRENCE_KEY`."""

    fn: RecurrenceFn
    kernels: str  # `FAST_KERNELS` or `PLAIN_TORCH`


_originals: dict[Callable[..., Any], Callable[..., Any]] = {}  # by wrapper


def intercept_recurrences(model: nn.Module) -> bool:
    """Wrap the convolution and scan functions in the model's Python modules. Return whether it has any."""
    modules = {sys.modules[type(layer).__module__] for layer in model.modules()}
    found = [(modelling, name) for modelling in modules for name in _HANDLERS if name in vars(modelling)]
    for modelling, name in found:
        if getattr(modelling, name) not in _originals:
            setattr(modelling, name, _wrap(modelling, name))
    return bool(found)


def _wrap(modelling: ModuleType, name: str) -> Callable[..., Any]:
    """Return the wrapper for the function `name` of one of transformers' modelling modules."""
    original, module_name = getattr(modelling, name), modelling.__name__
    parameters = tuple(inspect.signature(_HANDLERS[name]).parameters)[2:]  # those of the original function

    @wraps(original, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            named = {key: value for key, value in kwargs.items() if key in parameters}
            return _record_opaque_call(module_name, name, dict(zip(parameters, args)) | named)
        if (run := current_run.get()) and run.recurrence:
            return _HANDLERS[name](run, modelling, *args, **kwargs)
        first = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        return (plain_function(original) if _is_fp32_on_a_gpu(first) else original)(*args, **kwargs)

    _originals[wrapper] = original
    return wrapper


def _record_opaque_call(module_name: str, name: str, arguments: dict[str, Any]) -> Any:
    """Record a wrapped call as the opaque operator. A compiled block never asks for a final state."""
    if name == MAMBA2_MIXER:
        return _fused_mixer()
    tensors = {key: value for key, value in arguments.items() if isinstance(value, Tensor)}
    constants = {key: value for key, value in arguments.items() if key not in tensors}
    if name == CONVOLUTION:  # in memory its channels come last
        tensors["hidden_states"] = tensors["hidden_states"].mT
    like = tensors["value" if name == DELTA_RULE else "hidden_states"]
    (output,) = call_eagerly(
        _run_opaque_call, None, list(tensors.values()), [like], module_name, name, list(tensors), constants
    )
    if name == CONVOLUTION:
        return output.mT
    return (output, None) if name == DELTA_RULE else output


def _run_opaque_call(
    _: None, inputs: list[Tensor], module_name: str, name: str, keys: list[str], constants: dict[str, Any]
) -> list[Tensor]:
    """Make the call that `_record_opaque_call` recorded, when the compiled block runs."""
    wrapper, arguments = getattr(sys.modules[module_name], name), dict(zip(keys, inputs)) | constants
    if name == CONVOLUTION:
        return [wrapper(arguments.pop("hidden_states").mT, **arguments).mT]
    return [wrapper(**arguments)[0] if name == DELTA_RULE else wrapper(**arguments)]


def _dispatch(run: BlockRun, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
    """Hand a recurrence to the pass's `RecurrenceFn`, under a key that is the same in every pass."""
    run.num_recurrences += 1
    key = run.block.padless_settings.index, "state", run.num_recurrences
    if run.recurrence.kernels == PLAIN_TORCH or _is_fp32_on_a_gpu(inputs[0]):
        recurrence = to_plain_torch(recurrence)
    with set_context_var(current_run, None):  # another library's patch may call the wrapper again
        return run.recurrence.fn(key, recurrence, inputs)


def _is_fp32_on_a_gpu(tensor: Tensor) -> bool:
    """Return whether to avoid Triton's kernels, which round fp32 to TF32 and so fail the self-check."""
    return tensor.is_cuda and tensor.dtype == torch.float32


def _original_functions(modelling: ModuleType, *names: str) -> list[Any]:
    return [_originals.get(function, function) for function in (getattr(modelling, name) for name in names)]


def _convolution(
    run: BlockRun,
    modelling: ModuleType,
    hidden_states: Tensor,  # [1, channels, T]
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    if dilation != 1:
        raise Unsupported("its convolutions are dilated")
    sequence_fn, step_fn = _original_functions(modelling, CONVOLUTION, "causal_conv1d_update")
    return _dispatch(run, Convolution(sequence_fn, step_fn, weight, bias, activation), hidden_states.mT).mT


def _delta_rule(
    run: BlockRun,
    modelling: ModuleType,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    sequence_fn, step_fn = _original_functions(modelling, DELTA_RULE, "torch_recurrent_gated_delta_rule")
    rule = DeltaRule(sequence_fn, step_fn, use_qk_l2norm_in_kernel)
    return _dispatch(run, rule, query, key, value, g, beta), None


def _mamba2_scan(
    run: BlockRun,
    modelling: ModuleType,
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
    # Applied here and not in the scan, because padding needs a time step of zero, which a limit would raise.
    dt = dt.float() + dt_bias.float()
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    sequence_fn, step_fn = _original_functions(modelling, MAMBA2_SCAN, "mamba2_selective_state_update")
    return _dispatch(run, Mamba2Scan(sequence_fn, step_fn, A, D, chunk_size), hidden_states, dt, B, C)


def _fused_mixer(*_: Any, **__: Any) -> None:
    """Disable Mamba-2's fused layer kernel. Given None, the layer calls its convolution and scan instead."""


# A handler takes the block's run, the modelling module, and then the original function's arguments.
_HANDLERS: dict[str, Callable[..., Any]] = {
    CONVOLUTION: _convolution,
    DELTA_RULE: _delta_rule,
    MAMBA2_SCAN: _mamba2_scan,
    MAMBA2_MIXER: _fused_mixer,
}
