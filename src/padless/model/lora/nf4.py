"""Frozen linear layers in 4-bit NormalFloat (NF4), as in QLoRA (Dettmers et al. 2023, arXiv 2305.14314).

bitsandbytes quantises and dequantises the weights, and torch does the matmul. bitsandbytes' own layers choose
a kernel by the number of rows, and on some CPUs go through bf16 when no gradient is needed, so the batch's
layout would change their result.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from padless.kernels.cpu import matmul
from padless.kernels.opaque_op import call_eagerly, shape_only

BLOCK = 64  # weights that share a scale
BYTES_PER_WEIGHT = 1 / 2 + 4 / BLOCK


@dataclass(frozen=True, eq=False)
class Nf4Weight:
    """A weight matrix in NF4.

    It is neither a parameter nor a buffer, so nothing casts, shards, copies or saves it.
    """

    packed: Tensor  # uint8 [weights / 2], the first weight of each pair in the high bits
    scales: Tensor  # fp32 [blocks]
    levels: Tensor  # fp32 [16]
    shape: tuple[int, int]  # outputs, inputs
    block: int
    dtype: torch.dtype  # the model's compute dtype
    factors: tuple[Tensor, ...] = ()  # A and B of the adapters that the run starts from, in fp32
    use_kernel: bool = False  # set once bitsandbytes' dequantisation kernel has passed its check

    @classmethod
    def from_quant_state(cls, packed: Tensor, state: Any) -> "Nf4Weight":
        """Wrap packed bits and bitsandbytes' `QuantState`. Doubly quantised scales are expanded to fp32."""
        from bitsandbytes.functional import dequantize_blockwise

        scales = state.absmax
        if state.nested:
            scales = dequantize_blockwise(scales, state.state2) + state.offset
        packed, (outputs, inputs) = packed.flatten().view(torch.uint8), state.shape
        return cls(
            packed, scales.float(), state.code.float(), (outputs, inputs), state.blocksize, state.dtype
        )

    @classmethod
    def quantize(cls, weight: Tensor) -> "Nf4Weight":
        from bitsandbytes.functional import quantize_4bit

        return cls.from_quant_state(
            *quantize_4bit(weight.detach().contiguous(), blocksize=BLOCK, quant_type="nf4")
        )

    def __deepcopy__(self, _: object) -> "Nf4Weight":
        return self

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.packed, self.scales, self.levels, *self.factors))

    def to(self, device: torch.device, dtype: torch.dtype) -> "Nf4Weight":
        packed, scales, levels, *factors = (
            tensor.to(device) for tensor in (self.packed, self.scales, self.levels, *self.factors)
        )
        return replace(self, packed=packed, scales=scales, levels=levels, factors=tuple(factors), dtype=dtype)

    def with_adapter(self, down: Tensor, up: Tensor) -> "Nf4Weight":
        """Return this weight plus `up @ down`.

        The adapter is kept as factors, since quantising the sum would round most of it away.
        """
        if self.factors:
            down, up = torch.cat([self.factors[0], down]), torch.cat([self.factors[1], up], 1)
        return replace(self, factors=(down.float(), up.float()))

    def quant_state(self, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
        """Build the `QuantState` with which bitsandbytes reads these bits as a `shape` tensor of `dtype`."""
        from bitsandbytes.functional import QuantState

        return QuantState(self.scales, torch.Size(shape), self.levels, self.block, "nf4", dtype)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """Return the `[outputs, inputs]` matrix: each level times its block's scale in fp32, rounded once."""
        unpack = self._dequantize_with_kernel if self.use_kernel else self._dequantize_with_torch
        flat = unpack(torch.float32 if self.factors else dtype)
        weight = flat[: self.shape[0] * self.shape[1]].view(self.shape)
        return (weight.addmm_(self.factors[1], self.factors[0]) if self.factors else weight).to(dtype)

    def _dequantize_with_kernel(self, dtype: torch.dtype) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        fills_blocks = 2 * len(self.packed) == len(self.scales) * self.block
        packed = self.packed if fills_blocks else self._pad_to_blocks()
        return dequantize_4bit(packed, self.quant_state((len(self.scales), self.block), dtype)).view(-1)

    def _dequantize_with_torch(self, dtype: torch.dtype) -> Tensor:
        pairs = torch.stack([self.levels.repeat_interleave(16), self.levels.repeat(16)], 1)  # [256, 2]
        levels = pairs.index_select(0, self._pad_to_blocks().int()).view(-1, self.block)
        return levels.mul_(self.scales[:, None]).view(-1).to(dtype)

    def _pad_to_blocks(self) -> Tensor:
        return F.pad(self.packed, (0, len(self.scales) * self.block // 2 - len(self.packed)))


class Nf4Linear(nn.Linear):
    """A frozen linear layer with an `Nf4Weight`. It subclasses `nn.Linear` so that peft can adapt it."""

    def __init__(self, nf4: Nf4Weight, bias: nn.Parameter | None, was_conv1d: bool) -> None:
        nn.Module.__init__(self)
        self.nf4, self.was_conv1d, self.shape_only = nf4, was_conv1d, False
        self.out_features, self.in_features = nf4.shape
        self.register_parameter("bias", bias)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The dequantised weight, for models that read it without calling the layer, as Mamba's do."""
        nf4 = self.nf4
        if self.shape_only:
            return nf4.scales.new_full((), torch.nan, dtype=nf4.dtype).expand(nf4.shape)
        return nf4.dequantize(nf4.dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, self.in_features)
        if torch.compiler.is_compiling():  # the compiler might keep the unpacked weight for the backward pass
            like = shape_only(rows, (rows.shape[0], self.out_features))
            (outputs,) = call_eagerly(_multiply, self, [rows], [like])
        else:
            (outputs,) = _multiply(self, [rows])
        outputs = outputs if self.bias is None else outputs + self.bias
        return outputs.view(*inputs.shape[:-1], self.out_features)


def _multiply(layer: Nf4Linear, inputs: list[Tensor]) -> list[Tensor]:
    return [_Nf4Matmul.apply(inputs[0], layer.nf4)]


class _Nf4Matmul(torch.autograd.Function):
    """A matmul that dequantises the weight again in the backward pass, instead of saving it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, nf4: Nf4Weight) -> Tensor:
        ctx.nf4 = nf4
        return matmul.linear(rows, nf4.dequantize(rows.dtype))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return matmul.linear(grad_output, ctx.nf4.dequantize(grad_output.dtype).T), None


def nf4_layers(module: nn.Module) -> dict[str, Nf4Linear]:
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, Nf4Linear)}


@contextmanager
def shapes_only(module: nn.Module) -> Iterator[None]:
    """Make each NF4 layer's `weight` a cheap placeholder with the right shape, dtype and device.

    peft reads every weight several times as it adds adapters, and each read would dequantise it.
    """
    layers = nf4_layers(module).values()
    for layer in layers:
        layer.shape_only = True
    try:
        yield
    finally:
        for layer in layers:
            layer.shape_only = False
