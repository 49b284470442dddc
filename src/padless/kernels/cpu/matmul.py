"""Products with weight matrices, outside autograd, by the fastest library that is exact.

torch gives fp32 products on a CPU to MKL, which reaches half the rate of oneDNN on AMD's cores with AVX-512.
The choice is never made by a timing: a resumed run must round as the first one did.
"""

import os
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

SMALLEST_WEIGHT = 2**16  # oneDNN compiles a kernel for each shape, which a smaller one would not repay
KERNELS_KEPT = 128  # by default 1,024, of up to a megabyte each, and every microbatch has new shapes
GRADIENT_ROWS = 2048  # of a weight's gradient at a time, so that the head's is never held twice


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` of `[rows, inputs]` and `[outputs, inputs]`."""
    if len(rows) and suits_onednn(weight):
        return onednn_linear(rows, weight, bias)
    return F.linear(rows, weight, bias)


def weight_gradient(
    gradient: Tensor, rows: Tensor, total: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """`[outputs, inputs]`, from `[rows, outputs]` and `[rows, inputs]`.

    It is added to `total` in place, or else is a new tensor of `dtype`. Either may be fp32 beside bf16 rows.
    """
    adds = total is not None
    if total is None:
        total = rows.new_empty(gradient.shape[1], rows.shape[1], dtype=dtype)
    widens = total.dtype != rows.dtype
    if widens and not total.is_cpu:
        return torch.addmm(total, gradient.T, rows, total.dtype, beta=int(adds), out=total)
    if not (widens or (len(rows) and suits_onednn(total))):
        return total.addmm_(gradient.T, rows, beta=int(adds))
    columns = rows.contiguous().T
    for part, of_outputs in zip(total.split(GRADIENT_ROWS), gradient.T.split(GRADIENT_ROWS)):
        product = (F.linear if widens else onednn_linear)(of_outputs, columns)
        part.add_(product) if adds else part.copy_(product)
    return total


def suits_onednn(weight: Tensor) -> bool:
    return (
        weight.numel() >= SMALLEST_WEIGHT
        and has_onednn(weight)
        and (weight.is_contiguous() or weight.T.is_contiguous())
    )


def has_onednn(like: Tensor) -> bool:
    return (
        like.is_cpu
        and like.dtype == torch.float32
        and bool(torch.backends.mkldnn.enabled)
        and onednn_is_chosen()
    )


@cache
def onednn_is_chosen() -> bool:
    if not _is_amd_with_avx512():
        return False
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # its own cache, and torch's
        os.environ.setdefault(variable, str(KERNELS_KEPT))
    return onednn_is_exact()


def onednn_is_exact() -> bool:
    """The operator is private to torch, and oneDNN can be told to round its inputs to bf16."""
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
    """`weight` must be contiguous, or the transpose of that: there is no fast kernel for other strides."""
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")
