"""Frozen linear layers in 4-bit NormalFloat (NF4), as in QLoRA (Dettmers et al. 2023, arXiv 2305.14314).

bitsandbytes quantises and dequantises the weights, and torch does the matmul. bitsandbytes' own layers are
not used, because their result depends on how tokens are batched: they choose a kernel by the number of
tokens, and on some CPUs go through bf16 when no gradient is needed. This module also converts whole models to
and from NF4.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from padless.config import ModelConfig
from padless.errors import UserError
from padless.kernels.cpu import matmul
from padless.kernels.opaque_op import call_eagerly, shape_only
from padless.model.multimodal import TextPart, is_in_tower
from padless.model.patches import import_bitsandbytes

BLOCK = 64  # weights that share a scale
BYTES_PER_WEIGHT = 1 / 2 + 4 / BLOCK

# These layers are tiny. A small error in a router picks another expert, bitsandbytes cannot run Mamba's
# `dt_proj`, and transformers misreads a 4-bit `weights_proj` (sparse attention) or `block_inject_weight`.
NEVER_QUANTIZED = {"gate", "router", "shared_expert_gate", "dt_proj", "weights_proj", "block_inject_weight"}


@dataclass(frozen=True, eq=False)
class Nf4Weight:
    """A weight matrix in 4-bit NormalFloat (NF4).

    It is neither a parameter nor a buffer, so torch and FSDP do not cast, shard, copy or save it.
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
        packed, shape = packed.flatten().view(torch.uint8), tuple(state.shape)
        return cls(packed, scales.float(), state.code.float(), shape, state.blocksize, state.dtype)

    @classmethod
    def quantize(cls, weight: Tensor) -> "Nf4Weight":
        from bitsandbytes.functional import quantize_4bit

        packed, state = quantize_4bit(weight.detach().contiguous(), blocksize=BLOCK, quant_type="nf4")
        return cls.from_quant_state(packed, state)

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
        """Return this weight with the LoRA update `up @ down` attached.

        The two matrices are kept separately in fp32, because quantising the sum would round the update away.
        """
        if self.factors:
            down, up = torch.cat([self.factors[0], down]), torch.cat([self.factors[1], up], 1)
        return replace(self, factors=(down.float(), up.float()))

    def quant_state(self, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
        """Build the `QuantState` with which bitsandbytes reads these bits as a `shape` tensor of `dtype`."""
        from bitsandbytes.functional import QuantState

        return QuantState(self.scales, torch.Size(shape), self.levels, self.block, "nf4", dtype)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """Return the dequantised `[outputs, inputs]` matrix, with any attached LoRA update added.

        It is computed in fp32, and cast to `dtype` at the end.
        """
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


def stored_nf4_config(config: Any) -> dict[str, Any] | None:
    """Return a transformers config's `quantization_config` if it describes NF4 weights, or else None."""
    stored = getattr(config, "quantization_config", None) or {}
    return stored if stored.get("load_in_4bit") and stored.get("bnb_4bit_quant_type") == "nf4" else None


def add_skipped_module_aliases(stored: dict[str, Any], is_classifier: bool) -> None:
    """Add to an NF4 config's `llm_int8_skip_modules` the names that those modules get in padless.

    Names lose their `language_model.` prefix when only the text part of a multimodal model is loaded. A
    classifier is loaded with an LM head, which must stay unquantised too.
    """
    if skipped := stored.get("llm_int8_skip_modules"):
        in_text = [name.removeprefix("language_model.").replace(".language_model.", ".") for name in skipped]
        head = ["lm_head"] if is_classifier else []
        stored["llm_int8_skip_modules"] = sorted({*skipped, *in_text, *head})


def require_bitsandbytes(name: str) -> None:
    if not import_bitsandbytes():
        raise UserError(f"Holding {name} in 4 bits needs bitsandbytes: pip install 'padless[qlora]'.")


def layers_to_quantize(model: Any, stored: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return, by name, the linear layers that `model.quantize=nf4` converts.

    Given a checkpoint's `stored` quantization config, return those that the checkpoint holds in NF4 instead.
    """
    from transformers.quantizers.quantizers_utils import should_convert_module

    skipped = [*(model._keep_in_fp32_modules or ()), *((stored or {}).get("llm_int8_skip_modules") or ())]
    return {
        name: layer
        for name, layer in _linear_layers(model).items()
        if layer is not model.get_output_embeddings()
        and should_convert_module(name, skipped)
        and (stored or (not is_in_tower(name) and NEVER_QUANTIZED.isdisjoint(name.split("."))))
    }


def quantize_model(model: Any, name: str) -> None:
    """Convert the model's linear layers to NF4 in place. `name` is the model's, for error messages.

    It works on the CPU, so that every rank and a later export get the same bits.
    """
    paths = list(layers_to_quantize(model))
    if not paths:
        raise UserError(f"{name} has no plain linear layers to quantise. Leave out the quantize=nf4 setting.")
    for path in paths:
        layer = model.get_submodule(path)
        was_conv1d = not isinstance(layer, nn.Linear)
        nf4 = Nf4Weight.quantize(layer.weight.T if was_conv1d else layer.weight)
        model.set_submodule(path, Nf4Linear(nf4, layer.bias, was_conv1d))


def convert_bitsandbytes_layers(model: Any, source: ModelConfig) -> None:
    """Replace bitsandbytes' `Linear4bit` layers with `Nf4Linear` layers that hold the same bits."""
    from bitsandbytes.nn import Linear4bit

    for path, layer in list(model.named_modules()):
        if isinstance(layer, Linear4bit):
            if (state := getattr(layer.weight, "quant_state", None)) is None:
                raise UserError(
                    f"The config of {source.name_or_path} says that {path} is in 4 bits, but it is not."
                )
            nf4 = Nf4Weight.from_quant_state(layer.weight.data, state)
            converted = Nf4Linear(nf4, layer.bias, was_conv1d=layer.source_cls is not nn.Linear)
            is_head = layer is model.get_output_embeddings()  # the fused head reads its weight for each chunk
            model.set_submodule(path, _dequantize_layer(converted) if is_head else converted)
    model.hf_quantizer.remove_quantization_config(model)
    # If these attributes stayed, peft would expect bitsandbytes' layers, and transformers 5.17 would fail to
    # save the model.
    for mark in ("is_loaded_in_4bit", "hf_device_map", "_weight_conversions"):
        vars(model).pop(mark, None)
    if not all(parameter.is_floating_point() for parameter in model.parameters()):
        raise experts_in_4_bits_error(source)


def experts_in_4_bits_error(source: ModelConfig) -> UserError:
    return UserError(
        f"{source.name_or_path} holds more than linear layers in 4 bits, such as experts, which transformers "
        f"cannot load. Use the unquantised model, with {source.key('quantize')}=nf4."
    )


def dequantize_model(model: Any) -> Any:
    """Replace the NF4 layers with ordinary layers that hold their dequantised weights, and cast to fp32."""
    for path, layer in nf4_layers(model).items():
        model.set_submodule(path, _dequantize_layer(layer))
    return model.float()


def packed_tensors(layer: Nf4Linear, key: str, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return an NF4 layer's packed weight and quantisation state, named as transformers stores them.

    `key` is the weight's name in the file.
    """
    state = layer.nf4.quant_state(layer.nf4.shape, dtype).as_dict(packed=True)
    return {key: layer.nf4.packed[:, None]} | {f"{key}.{part}": t.clone() for part, t in state.items()}


def build_quantization_config(model: Any, part: TextPart | None) -> dict[str, Any]:
    """Return the `quantization_config` for the `config.json` of a model with NF4 layers.

    For a multimodal model, it lists each unquantised layer by its name in both the text-only and the full
    model.
    """
    skipped = set(_linear_layers(model))
    if part:
        skipped |= set(map(part.to_full_name, skipped))
        skipped |= {prefix.removesuffix(".") for prefix in part.tower_prefixes}
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=model.dtype,
        llm_int8_skip_modules=sorted(skipped),
    ).to_dict()


def describe_quantization(model: Any) -> str:
    """Return a sentence on how much of the model is in NF4, or an empty string if none of it is."""
    matrices = [layer.nf4 for layer in nf4_layers(model).values()]
    if not matrices:
        return ""
    quantized, others = sum(math.prod(weight.shape) for weight in matrices), model.num_parameters()
    size = sum(weight.nbytes for weight in matrices) / 2**20
    text = f"{quantized / (quantized + others):.0%} of the weights are NF4, in {size:,.0f} MiB on each rank"
    if any(".experts." in name and weight.ndim == 3 for name, weight in model.named_parameters()):
        text += "; the experts are not linear layers, and stay unquantised"
    return text


def _linear_layers(model: nn.Module) -> dict[str, Any]:
    from transformers.pytorch_utils import Conv1D

    return {name: part for name, part in model.named_modules() if type(part) in (nn.Linear, Conv1D)}


def _dequantize_layer(layer: Nf4Linear) -> nn.Module:
    """Return an ordinary fp32 layer with the NF4 layer's dequantised weight."""
    from transformers.pytorch_utils import Conv1D

    weight, (outputs, inputs) = layer.nf4.dequantize(torch.float32), layer.nf4.shape
    with torch.device("meta"):
        plain: Any = Conv1D(outputs, inputs) if layer.was_conv1d else nn.Linear(inputs, outputs)
    plain.weight, plain.bias = nn.Parameter(weight.T.contiguous() if layer.was_conv1d else weight), layer.bias
    return plain.eval()
