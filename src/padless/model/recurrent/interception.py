"""Hands a model's convolutions and scans to the `Recurrer` that a forward pass names.

Transformers has no interface for these, as it has for attention: its layers call functions of their modelling
file. Those are wrapped, and go straight on to the stock ones except inside a block that was given a recurrer.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from types import MethodType, ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from padless.model.attention import Unsupported
from padless.model.blocks import blocks
from padless.model.recurrent.recurrences import (
    Convolution,
    DeltaRule,
    Mamba2Scan,
    Recurrence,
    Recurrer,
    in_plain_torch,
)

KEYWORD = "padless_recurrence"
# On a GPU the first are the model's own functions, which use the kernel packages that are installed.
FAST_KERNELS, PLAIN_TORCH = "recurrent kernels", "recurrences in plain torch"


class Recurring(NamedTuple):
    """The value of `KEYWORD`."""

    recur: Recurrer
    kernels: str


@dataclass
class _Block:
    """One run of one block's forward. Gradient checkpointing's second run counts its calls anew."""

    number: int
    recurring: Recurring
    calls: int = 0

    def hand_over(self, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
        self.calls += 1
        if self.recurring.kernels == PLAIN_TORCH or _is_fp32_on_a_gpu(inputs[0]):
            recurrence = in_plain_torch(recurrence)
        with _inside(None):  # another library's patch of a stock function may call the wrapper
            return self.recurring.recur((self.number, "state", self.calls), recurrence, inputs)


_running: ContextVar[_Block | None] = ContextVar("running", default=None)
_stock: dict[Callable[..., Any], Callable[..., Any]] = {}  # by wrapper


def intercept_recurrences(model: nn.Module) -> bool:
    """Whether the model's code has any. If so, its blocks now take `KEYWORD`."""
    files = {sys.modules[type(part).__module__] for part in model.modules()}
    found = [(file, name) for file in files for name in _HANDLERS if name in vars(file)]
    for file, name in found:
        if getattr(file, name) not in _stock:
            setattr(file, name, _wrapped(file, name))
    for number, block in enumerate(blocks(model) if found else ()):
        # Not a hook, which gradient checkpointing would not run again. A deep copy binds a method anew.
        vars(block).update(padless_number=number, forward=MethodType(_block_forward, block))
    return bool(found)


def _block_forward(block: Any, *args: Any, **kwargs: Any) -> Any:
    recurring = kwargs.pop(KEYWORD, None)
    with _inside(recurring and _Block(block.padless_number, recurring)):
        return type(block).forward(block, *args, **kwargs)


@contextmanager
def _inside(block: _Block | None) -> Iterator[None]:
    before = _running.set(block)
    try:
        yield
    finally:
        _running.reset(before)


def _wrapped(file: ModuleType, name: str) -> Callable[..., Any]:
    stock = getattr(file, name)

    @wraps(stock, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if block := _running.get():
            return _HANDLERS[name](block, file, *args, **kwargs)
        first = next(each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
        return (inspect.unwrap(stock) if _is_fp32_on_a_gpu(first) else stock)(*args, **kwargs)

    _stock[wrapper] = stock
    return wrapper


def _is_fp32_on_a_gpu(tensor: Tensor) -> bool:
    """Triton's kernels would round that to TF32, and the self-check, which runs in fp32, would fail."""
    return tensor.is_cuda and tensor.dtype == torch.float32


def _stock_functions(file: ModuleType, *names: str) -> list[Any]:
    return [_stock.get(function, function) for function in (getattr(file, name) for name in names)]


def _convolution(
    block: _Block,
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
    whole, one = _stock_functions(file, "causal_conv1d_fn", "causal_conv1d_update")
    return block.hand_over(Convolution(whole, one, weight, bias, activation), hidden_states.mT).mT


def _delta_rule(
    block: _Block,
    file: ModuleType,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    whole, one = _stock_functions(file, "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")
    return block.hand_over(DeltaRule(whole, one, use_qk_l2norm_in_kernel), query, key, value, g, beta), None


def _mamba2_scan(
    block: _Block,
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
    whole, one = _stock_functions(file, "mamba2_chunk_scan", "mamba2_selective_state_update")
    return block.hand_over(Mamba2Scan(whole, one, A, D, chunk_size), hidden_states, dt, B, C)


def _fused_mixer(*_: Any, **__: Any) -> None:
    """One kernel for the whole layer would pass the others by. Given None, the layer calls them."""


_HANDLERS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "mamba2_chunk_scan": _mamba2_scan,
    "mamba2_split_conv1d_scan_combined": _fused_mixer,
}
