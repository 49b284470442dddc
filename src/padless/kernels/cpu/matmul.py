"""The matmuls of linear layers, outside autograd, using oneDNN on the CPUs where that is faster.

On a CPU, torch runs fp32 matmuls in MKL, which on AMD cores with AVX-512 is half as fast as oneDNN. On other
hardware these functions call torch's usual matmuls. The library is never chosen by timing it, because a
resumed run must make the same choice to get the same rounding.
"""

import os
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

SMALLEST_WEIGHT = 2**16  # oneDNN compiles a kernel for each shape, which does not pay for fewer elements
KERNEL_CACHE_SIZE = 128  # the default is 1,024, at up to a megabyte each, and every microbatch has new shapes
GRADIENT_ROWS = 2048  # rows of a weight's gradient computed at a time, so the LM head's never exists twice


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear` of `[rows, inputs]` and an `[outputs, inputs]` weight, with oneDNN if faster."""
    if len(rows) and suits_onednn(weight):
        return onednn_linear(rows, weight, bias)
    return F.linear(rows, weight, bias)


def weight_gradient(
    grad_output: Tensor, rows: Tensor, total: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """Return a linear layer's weight gradient, `grad_output.T @ rows`, as `[outputs, inputs]`.

    The result is added to `total` in place, or else is a new tensor of `dtype`. Either may be fp32 while the
    operands are bf16.
    """
    adds = total is not None
    if total is None:
        total = rows.new_empty(grad_output.shape[1], rows.shape[1], dtype=dtype)
    widens = total.dtype != rows.dtype
    if widens and not total.is_cpu:
        return torch.addmm(total, grad_output.T, rows, total.dtype, beta=int(adds), out=total)
    if not (widens or (len(rows) and suits_onednn(total))):
        return total.addmm_(grad_output.T, rows, beta=int(adds))
    columns = rows.contiguous().T
    for chunk, grad_chunk in zip(total.split(GRADIENT_ROWS), grad_output.T.split(GRADIENT_ROWS)):
        result = F.linear(grad_chunk, columns) if widens else onednn_linear(grad_chunk, columns)
        if adds:
            chunk.add_(result)
        else:
            chunk.copy_(result)
    return total


def suits_onednn(weight: Tensor) -> bool:
    """Return whether matmuls with this weight should use oneDNN, given the weight's shape and strides."""
    return (
        weight.numel() >= SMALLEST_WEIGHT
        and has_onednn(weight)
        and (weight.is_contiguous() or weight.T.is_contiguous())
    )


def has_onednn(like: Tensor) -> bool:
    """Return whether oneDNN is in use for tensors of this device and dtype."""
    return (
        like.is_cpu
        and like.dtype == torch.float32
        and bool(torch.backends.mkldnn.enabled)
        and onednn_is_chosen()
    )


@cache
def onednn_is_chosen() -> bool:
    """Return whether oneDNN is faster than MKL on this CPU, and agrees with `F.linear` in fp32.

    If oneDNN is faster, this function also limits how many compiled kernels oneDNN keeps in memory.
    """
    if not _is_amd_with_avx512():
        return False
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # its own cache, and torch's
        os.environ.setdefault(variable, str(KERNEL_CACHE_SIZE))
    return onednn_is_exact()


def onednn_is_exact() -> bool:
    """Return whether oneDNN's linear operator exists and agrees with `F.linear` in fp32.

    Neither is certain: the operator is private to torch, and oneDNN can be set to round its inputs to bf16.
    """
    numbers = torch.randn(
        3, 96, 96, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu"
    )
    rows, weight, bias = numbers[0], numbers[1], numbers[2, 0]
    try:
        return all(
            torch.allclose(onednn_linear(left, right, bias), F.linear(left, right, bias), rtol=0, atol=2e-4)
            for left in (rows, rows.T)
            for right in (weight, weight.T)
        )
    except (AttributeError, RuntimeError):  # a build without it, or another signature
        return False


def _is_amd_with_avx512() -> bool:
    cpuinfo = Path("/proc/cpuinfo")
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and cpuinfo.exists() and "AuthenticAMD" in cpuinfo.read_text()


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear` by oneDNN. It is fast only if `weight` or its transpose is contiguous."""
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")
