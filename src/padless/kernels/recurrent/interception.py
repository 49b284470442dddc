"""Redirects a hybrid model's recurrent layers to padless, which runs them correctly on packed rows.

transformers has no interface for replacing their convolutions and scans, as it has for attention: the layers
call functions of their `modeling_*.py` module. So those functions are wrapped. A wrapper calls the original,
except inside a transformer block that was given a `RecurrenceBackend`.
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
from padless.kernels.block_forward import BlockContext, current_context, set_context_var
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

# The two ways to run convolutions and scans. On a GPU, `FAST_KERNELS` means transformers' own functions,
# which use a kernel package such as flash-linear-attention if it is installed.
FAST_KERNELS, PLAIN_TORCH = "recurrent kernels", "recurrences in plain torch"
# The names of the wrapped functions in transformers' modelling modules.
CONVOLUTION, DELTA_RULE = "causal_conv1d_fn", "torch_chunk_gated_delta_rule"
MAMBA2_SCAN, MAMBA2_MIXER = "mamba2_chunk_scan", "mamba2_split_conv1d_scan_combined"


class RecurrenceBackend(NamedTuple):
    """The function and the kernels with which one forward pass runs the model's recurrent layers.

    Transformer blocks receive it as the keyword argument that `RECURRENCE_KEY` names.
    """

    fn: RecurrenceFn
    kernels: str  # `FAST_KERNELS` or `PLAIN_TORCH`


_originals: dict[Callable[..., Any], Callable[..., Any]] = {}  # by wrapper


def intercept_recurrences(model: nn.Module) -> bool:
    """Patch the functions that the model's recurrent layers call. Return whether it has such layers.

    These are the convolution and scan functions of its `modeling_*.py` modules.
    """
    modules = {sys.modules[type(layer).__module__] for layer in model.modules()}
    found = [(modelling, name) for modelling in modules for name in _HANDLERS if name in vars(modelling)]
    for modelling, name in found:
        if getattr(modelling, name) not in _originals:
            setattr(modelling, name, _wrap(modelling, name))
    return bool(found)


def _wrap(modelling: ModuleType, name: str) -> Callable[..., Any]:
    """Return a wrapper that redirects a recurrent layer's convolution or scan function to padless.

    The function is `name` in `modelling`, one of transformers' `modeling_*.py` modules.
    """
    original, module_name = getattr(modelling, name), modelling.__name__
    parameters = tuple(inspect.signature(_HANDLERS[name]).parameters)[2:]  # those of the original function

    @wraps(original, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            named = {key: value for key, value in kwargs.items() if key in parameters}
            return _record_opaque_call(module_name, name, dict(zip(parameters, args)) | named)
        if (context := current_context.get()) and context.recurrence:
            return _HANDLERS[name](context, modelling, *args, **kwargs)
        first = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        return (plain_function(original) if _is_fp32_on_a_gpu(first) else original)(*args, **kwargs)

    _originals[wrapper] = original
    return wrapper


def _record_opaque_call(module_name: str, name: str, arguments: dict[str, Any]) -> Any:
    """Under torch.compile, record a recurrent layer's convolution or scan as an operator that runs eagerly.

    It returns no final recurrent state, which a compiled block never asks for.
    """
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
    """Run a recurrent layer's convolution or scan function in eager mode, on behalf of a compiled block."""
    wrapper, arguments = getattr(sys.modules[module_name], name), dict(zip(keys, inputs)) | constants
    if name == CONVOLUTION:
        return [wrapper(arguments.pop("hidden_states").mT, **arguments).mT]
    return [wrapper(**arguments)[0] if name == DELTA_RULE else wrapper(**arguments)]


def _dispatch(context: BlockContext, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
    """Run a recurrent layer's convolution or scan with the implementation set for this forward pass.

    The recurrent state is passed between microbatches under a key of two numbers: the transformer block's
    index, and how many convolutions and scans the block has run before this one. Both numbers are the same in
    every microbatch.
    """
    context.num_recurrences += 1
    key = context.block.padless_settings.index, "state", context.num_recurrences
    if context.recurrence.kernels == PLAIN_TORCH or _is_fp32_on_a_gpu(inputs[0]):
        recurrence = to_plain_torch(recurrence)
    with set_context_var(current_context, None):  # another library's patch may call the wrapper again
        return context.recurrence.fn(key, recurrence, inputs)


def _is_fp32_on_a_gpu(tensor: Tensor) -> bool:
    """Return whether the tensor is fp32 on a GPU. Triton's kernels would round it to TF32."""
    return tensor.is_cuda and tensor.dtype == torch.float32


def _original_functions(modelling: ModuleType, *names: str) -> list[Any]:
    return [_originals.get(function, function) for function in (getattr(modelling, name) for name in names)]


def _convolution(
    context: BlockContext,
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
    return _dispatch(
        context, Convolution(sequence_fn, step_fn, weight, bias, activation), hidden_states.mT
    ).mT


def _delta_rule(
    context: BlockContext,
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
    return _dispatch(context, rule, query, key, value, g, beta), None


def _mamba2_scan(
    context: BlockContext,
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
    # Apply dt's bias, softplus and limits here and not in the scan. Padding tokens need a dt of exactly zero,
    # which the lower limit would increase.
    dt = dt.float() + dt_bias.float()
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    sequence_fn, step_fn = _original_functions(modelling, MAMBA2_SCAN, "mamba2_selective_state_update")
    return _dispatch(context, Mamba2Scan(sequence_fn, step_fn, A, D, chunk_size), hidden_states, dt, B, C)


def _fused_mixer(*_: Any, **__: Any) -> None:
    """Stand in for Mamba-2's fused kernel, and return None.

    transformers' layer then falls back to running its convolution and its scan separately.
    """


# The replacement for each wrapped function. It takes the `BlockContext`, the `modeling_*.py` module, and then
# the original function's arguments.
_HANDLERS: dict[str, Callable[..., Any]] = {
    CONVOLUTION: _convolution,
    DELTA_RULE: _delta_rule,
    MAMBA2_SCAN: _mamba2_scan,
    MAMBA2_MIXER: _fused_mixer,
}
