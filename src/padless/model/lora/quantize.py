"""Whole models into NF4 and out of it, and the form that transformers stores them in."""

import math
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from padless.errors import UserError
from padless.model.lora.nf4 import Nf4Linear, Nf4Weight, nf4_layers
from padless.model.multimodal import TextPart, is_in_tower
from padless.model.patches import import_bitsandbytes

# All are tiny. A router's small error picks another expert, and bitsandbytes cannot run Mamba's `dt_proj`.
# In 4 bits, transformers misreads a sparse attention's `weights_proj` and Qwen4's `block_inject_weight`.
KEPT = {"gate", "router", "shared_expert_gate", "dt_proj", "weights_proj", "block_inject_weight"}


def stored_nf4_config(config: Any) -> dict[str, Any] | None:
    """A checkpoint's `quantization_config`, if that is NF4. `load_config` keeps it under another name."""
    stored = getattr(config, "quantization_config", None) or getattr(config, "stored_nf4", None) or {}
    return stored if stored.get("load_in_4bit") and stored.get("bnb_4bit_quant_type") == "nf4" else None


def name_skipped_as_loaded(stored: dict[str, Any], is_classifier: bool) -> None:
    """We may load only a checkpoint's text part, and we put a language model's head on a classifier."""
    if skipped := stored.get("llm_int8_skip_modules"):
        in_text = [name.removeprefix("language_model.").replace(".language_model.", ".") for name in skipped]
        stored["llm_int8_skip_modules"] = sorted({*skipped, *in_text, *["lm_head"] * is_classifier})


def require_bitsandbytes(name: str) -> None:
    if not import_bitsandbytes():
        raise UserError(f"Holding {name} in 4 bits needs bitsandbytes: pip install 'padless[qlora]'.")


def layers_to_quantize(model: Any, stored: dict[str, Any] | None = None) -> dict[str, Any]:
    """The plain linear layers of the text backbone, or those that a checkpoint has `stored` in NF4."""
    from transformers.quantizers.quantizers_utils import should_convert_module

    skipped = [*(model._keep_in_fp32_modules or ()), *((stored or {}).get("llm_int8_skip_modules") or ())]
    return {
        name: layer
        for name, layer in _linear_layers(model).items()
        if layer is not model.get_output_embeddings()
        and should_convert_module(name, skipped)
        and (stored or (not is_in_tower(name) and KEPT.isdisjoint(name.split("."))))
    }


def quantize_model(model: Any, name: str) -> None:
    """A layer at a time, and on the CPU, so that every rank and a later export get the same bits."""
    paths = list(layers_to_quantize(model))
    if not paths:
        raise UserError(f"{name} has no plain linear layers to quantise. Leave quantize out.")
    for path in paths:
        layer = model.get_submodule(path)
        was_conv1d = not isinstance(layer, nn.Linear)
        nf4 = Nf4Weight.quantize(layer.weight.T if was_conv1d else layer.weight)
        model.set_submodule(path, Nf4Linear(nf4, layer.bias, was_conv1d))


def convert_bitsandbytes_layers(model: Any, name: str) -> None:
    """Moves the bits of bitsandbytes' layers into ours, as they are."""
    from bitsandbytes.nn import Linear4bit

    for path, layer in list(model.named_modules()):
        if isinstance(layer, Linear4bit):
            if (state := getattr(layer.weight, "quant_state", None)) is None:
                raise UserError(f"The config of {name} says that {path} is in 4 bits, and its weight is not.")
            nf4 = Nf4Weight.from_quant_state(layer.weight.data, state)
            ours = Nf4Linear(nf4, layer.bias, was_conv1d=layer.source_cls is not nn.Linear)
            # The chunked head reads its weight over and over.
            model.set_submodule(path, _plain(ours) if layer is model.get_output_embeddings() else ours)
    model.hf_quantizer.remove_quantization_config(model)
    # By these, peft would look for bitsandbytes' layers, and transformers 5.17 would fail to save the model.
    for mark in ("is_loaded_in_4bit", "hf_device_map", "_weight_conversions"):
        vars(model).pop(mark, None)
    if not all(parameter.is_floating_point() for parameter in model.parameters()):
        raise experts_in_4_bits(name)


def experts_in_4_bits(name: str) -> UserError:
    return UserError(
        f"{name} holds more than linear layers in 4 bits, such as experts, which transformers cannot load. "
        "Take the original model, with model.quantize=nf4."
    )


def dequantize_model(model: Any) -> Any:
    """The stock model in fp32, with the weights that the quantised one computes with."""
    for path, layer in nf4_layers(model).items():
        model.set_submodule(path, _plain(layer))
    return model.float()


def packed_tensors(layer: Nf4Linear, key: str, dtype: torch.dtype) -> dict[str, Tensor]:
    """A layer's weight as transformers stores it under `key`, so that it and peft load the very same bits."""
    state = layer.nf4.state(layer.nf4.shape, dtype).as_dict(packed=True)
    return {key: layer.nf4.packed[:, None]} | {f"{key}.{part}": t.clone() for part, t in state.items()}


def build_quantization_config(model: Any, part: TextPart | None) -> dict[str, Any]:
    """For `config.json`. It lists the unquantised layers under each name that they may load as."""
    skipped = {*_linear_layers(model), "score"}  # a reward model's head too
    if part:
        skipped |= {*map(part.to_full_name, skipped), *(prefix.removesuffix(".") for prefix in part.others)}
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=model.dtype,
        llm_int8_skip_modules=sorted(skipped),
    ).to_dict()


def describe_quantization(model: Any) -> str:
    """In words, of a model as it was loaded. Empty if nothing is."""
    matrices = [layer.nf4 for layer in nf4_layers(model).values()]
    if not matrices:
        return ""
    inside, outside = sum(math.prod(each.shape) for each in matrices), model.num_parameters()
    size = sum(each.nbytes for each in matrices) / 2**20
    text = f"{inside / (inside + outside):.0%} of the weights are NF4, in {size:,.0f} MiB on each rank"
    if any(".experts." in name and each.ndim == 3 for name, each in model.named_parameters()):
        text += "; the experts are not linear layers, and stay unquantised"
    return text


def _linear_layers(model: nn.Module) -> dict[str, Any]:
    from transformers.pytorch_utils import Conv1D

    return {name: part for name, part in model.named_modules() if type(part) in (nn.Linear, Conv1D)}


def _plain(layer: Nf4Linear) -> nn.Module:
    from transformers.pytorch_utils import Conv1D

    weight, (outputs, inputs) = layer.nf4.dequantize(torch.float32), layer.nf4.shape
    with torch.device("meta"):
        plain: Any = Conv1D(outputs, inputs) if layer.was_conv1d else nn.Linear(inputs, outputs)
    plain.weight, plain.bias = nn.Parameter(weight.T.contiguous() if layer.was_conv1d else weight), layer.bias
    return plain.eval()
