"""Frozen linear layers in 4 bits (Dettmers et al. 2023, arXiv 2305.14314).

bitsandbytes packs and unpacks the weights, and torch multiplies. Its own layers choose a kernel by the number
of rows, and on some CPUs go through bf16 when no gradient is needed, so a layout would change their result.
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
BYTES_A_WEIGHT = 1 / 2 + 4 / BLOCK


@dataclass(frozen=True, eq=False)
class Nf4Weight:
    """A matrix. It is no parameter or buffer, so nothing casts, shards, copies or saves it."""

    packed: Tensor  # uint8 [weights / 2], the first of each two in the high bits
    scales: Tensor  # fp32 [blocks]
    levels: Tensor  # fp32 [16]
    shape: tuple[int, int]  # outputs, inputs
    block: int
    dtype: torch.dtype  # that the model computes in
    factors: tuple[Tensor, ...] = ()  # A and B of the adapters that the run starts from, in fp32
    use_kernel: bool = False  # bitsandbytes' has passed its check

    @classmethod
    def from_quant_state(cls, packed: Tensor, state: Any) -> "Nf4Weight":
        """From bitsandbytes' `QuantState`. Scales that are quantised themselves are expanded, once."""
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

    def plus(self, down: Tensor, up: Tensor) -> "Nf4Weight":
        """With `up @ down` added. Quantising the sum would round most of an adapter away."""
        if self.factors:
            down, up = torch.cat([self.factors[0], down]), torch.cat([self.factors[1], up], 1)
        return replace(self, factors=(down.float(), up.float()))

    def state(self, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
        from bitsandbytes.functional import QuantState

        return QuantState(self.scales, torch.Size(shape), self.levels, self.block, "nf4", dtype)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """Each level times its block's scale in fp32, rounded once."""
        unpack = self._by_kernel if self.use_kernel else self._by_formula
        flat = unpack(torch.float32 if self.factors else dtype)
        weight = flat[: self.shape[0] * self.shape[1]].view(self.shape)
        return (weight.addmm_(self.factors[1], self.factors[0]) if self.factors else weight).to(dtype)

    def _by_kernel(self, dtype: torch.dtype) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        whole = 2 * len(self.packed) == len(self.scales) * self.block
        packed = self.packed if whole else self._in_whole_blocks()
        return dequantize_4bit(packed, self.state((len(self.scales), self.block), dtype)).view(-1)

    def _by_formula(self, dtype: torch.dtype) -> Tensor:
        pairs = torch.stack([self.levels.repeat_interleave(16), self.levels.repeat(16)], 1)  # by byte
        levels = pairs.index_select(0, self._in_whole_blocks().int()).view(-1, self.block)
        return levels.mul_(self.scales[:, None]).view(-1).to(dtype)

    def _in_whole_blocks(self) -> Tensor:
        return F.pad(self.packed, (0, len(self.scales) * self.block // 2 - len(self.packed)))


class Nf4Linear(nn.Linear):
    """It is a `nn.Linear` so that peft adapts it as one."""

    def __init__(self, nf4: Nf4Weight, bias: nn.Parameter | None, was_conv1d: bool) -> None:
        nn.Module.__init__(self)
        self.nf4, self.was_conv1d, self.shape_only = nf4, was_conv1d, False
        self.out_features, self.in_features = nf4.shape
        self.register_parameter("bias", bias)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """For a model that reads it past `forward`, as Mamba's layers do."""
        nf4 = self.nf4
        if self.shape_only:
            return nf4.scales.new_full((), torch.nan, dtype=nf4.dtype).expand(nf4.shape)
        return nf4.dequantize(nf4.dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, self.in_features)
        if torch.compiler.is_compiling():  # the compiler might keep the unpacked weight for the backward pass
            like = shape_only(rows, (rows.shape[0], self.out_features))
            (product,) = call_eagerly(_multiply, self, [rows], [like])
        else:
            (product,) = _multiply(self, [rows])
        outputs = product if self.bias is None else product + self.bias
        return outputs.view(*inputs.shape[:-1], self.out_features)


def _multiply(layer: Nf4Linear, inputs: list[Tensor]) -> list[Tensor]:
    return [_Product.apply(inputs[0], layer.nf4)]


class _Product(torch.autograd.Function):
    """Unpacks the weight again for the backward pass, so that only one layer is ever held unpacked."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, nf4: Nf4Weight) -> Tensor:
        ctx.nf4 = nf4
        return matmul.linear(rows, nf4.dequantize(rows.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return matmul.linear(gradient, ctx.nf4.dequantize(gradient.dtype).T), None


def nf4_layers(module: nn.Module) -> dict[str, Nf4Linear]:
    return {name: part for name, part in module.named_modules() if isinstance(part, Nf4Linear)}


@contextmanager
def shapes_only(module: nn.Module) -> Iterator[None]:
    """Peft asks each layer's weight for its device and its dtype, several times."""
    layers = nf4_layers(module).values()
    for layer in layers:
        layer.shape_only = True
    try:
        yield
    finally:
        for layer in layers:
            layer.shape_only = False
