"""From a Hub name or a folder to a transformers model."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from padless.config import ModelConfig
from padless.errors import UserError
from padless.model.classifier import is_classifier, name_as_classifier
from padless.model.lora.merge import AdapterChanges, merge_adapter
from padless.model.lora.quantize import (
    convert_bitsandbytes_layers,
    dequantize_model,
    experts_in_4_bits,
    name_skipped_as_loaded,
    quantize_model,
    require_bitsandbytes,
    stored_nf4_config,
)
from padless.model.multimodal import TextPart, drop_towers
from padless.model.source import adapter_stack, explain_load_errors
from padless.model.vocabulary import add_tokens, embedding_and_head

PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16"}


def load_config(source: ModelConfig) -> Any:
    """Of the model as it is loaded."""
    config = _stored_config(adapter_stack(source)[0])
    if nf4 := stored_nf4_config(config):
        config.stored_nf4 = nf4
    vars(config).pop("quantization_config", None)
    name_as_classifier(config, source)
    return config


def _stored_config(source: ModelConfig) -> Any:
    with explain_load_errors(source):
        config = transformers.AutoConfig.from_pretrained(source.name_or_path, **_hub_arguments(source))
    quantised = getattr(config, "quantization_config", None)
    if quantised and quantised.get("quant_method") != "mxfp4" and not stored_nf4_config(config):
        raise UserError(
            f"{source.name_or_path} has quantised weights, which padless cannot train unless they are "
            "bitsandbytes' NF4. Take the original model, with model.quantize=nf4 if it must be small."
        )
    if nf4 := stored_nf4_config(config):
        name_skipped_as_loaded(nf4, is_classifier(config))
    if source.quantize or nf4:
        require_bitsandbytes(source.name_or_path)
    if config.is_encoder_decoder:
        raise UserError(
            f"{source.name_or_path} is an encoder-decoder; padless trains causal language models."
        )
    return config


def is_stored_quantized(source: ModelConfig) -> bool:
    return bool(stored_nf4_config(_stored_config(adapter_stack(source)[0])))


def is_quantized(source: ModelConfig) -> bool:
    return bool(source.quantize) or is_stored_quantized(source)


def load_model(source: ModelConfig, changes: AdapterChanges | None = None) -> Any:
    """On the CPU. An adapter is merged into its base in fp32, and `changes` is told what that changed."""
    return apply_adapters_and_tokens(load_base(source), source, changes or AdapterChanges())


def load_base(source: ModelConfig) -> Any:
    """The whole model under any adapters."""
    base = adapter_stack(source)[0]
    config = _stored_config(base)
    is_nf4, model = bool(stored_nf4_config(config)), _load_whole(base, config)
    if is_nf4:
        convert_bitsandbytes_layers(model, base.name_or_path)
    elif base.quantize:
        quantize_model(model, base.name_or_path)
    return model


def load_with_towers(base: ModelConfig) -> Any:
    """All of a multimodal checkpoint, in fp32."""
    config = _stored_config(base)
    with explain_load_errors(base):
        model = transformers.AutoModelForMultimodalLM.from_pretrained(
            base.name_or_path, config=config, dtype="auto", device_map={"": "cpu"}, **_hub_arguments(base)
        )
    if stored_nf4_config(config):
        convert_bitsandbytes_layers(model, base.name_or_path)
    return dequantize_model(model)


def apply_adapters_and_tokens(model: Any, source: ModelConfig, changes: AdapterChanges) -> Any:
    """Makes the source's base into the source."""
    base, *adapters = adapter_stack(source)
    for adapter in adapters:
        part = TextPart.find(model, load_config(base))
        model = merge_adapter(model.float(), adapter, part, changes)
    if rows := add_tokens(model, source):
        for name in embedding_and_head(model):
            changes.rows[name] |= rows
    return model.requires_grad_(True).eval()  # for good: dropout is always off


def _load_whole(source: ModelConfig, config: Any) -> Any:
    """In the stored precision, where the weights are only mapped from their file."""
    stock = dict[str, Any]()
    # SDPA cannot cap attention scores, and some versions of transformers drop the cap without a word.
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        stock["attn_implementation"] = "eager"
    if stored_nf4_config(config):
        stock |= {"config": config, "device_map": {"": "cpu"}}  # it would choose a GPU
    elif getattr(config, "quantization_config", None):  # GPT-OSS's MXFP4, which bf16 holds exactly
        stock["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    with explain_load_errors(source), _explaining_experts(source, config):
        model, found = _auto_class(config).from_pretrained(
            source.name_or_path, dtype="auto", output_loading_info=True, **stock, **_hub_arguments(source)
        )
    model = _for_text(model, config)
    # A classifier's backbone goes through the self-check under a head that is then dropped.
    backbone = f"{model.base_model_prefix}." if is_classifier(config) else ""
    needed = (name for name in model.state_dict() if name.startswith(backbone))
    if missing := sorted(set(found["missing_keys"]).intersection(needed)):
        raise UserError(
            f"{source.name_or_path} is not a complete causal language model: it lacks {missing[0]}."
        )
    if getattr(model.get_output_embeddings(), "weight", None) is not model.get_input_embeddings().weight:
        model.config.tie_word_embeddings = False  # transformers unties stored tensors that differ
    if hasattr(model.config, "output_router_logits"):
        model.config.output_router_logits = False  # the stock loss is over one microbatch: see router_loss.py
    return model


@contextmanager
def _explaining_experts(source: ModelConfig, config: Any) -> Iterator[None]:
    """transformers joins a layer's experts into one tensor, and cannot do that with packed ones."""
    try:
        yield
    except RuntimeError as error:
        if not (stored_nf4_config(config) and "ignore_mismatched_sizes" in str(error)):
            raise
        raise experts_in_4_bits(source.name_or_path) from error


def build_meta_model(source: ModelConfig, config: Any) -> Any:
    """The model's shapes, on the meta device."""
    with explain_load_errors(source), torch.device("meta"):
        model = _auto_class(config).from_config(
            copy.deepcopy(config), trust_remote_code=source.trust_remote_code
        )
    return _for_text(model, config)


def _auto_class(config: Any) -> Any:
    return (
        transformers.AutoModelForMultimodalLM
        if _is_only_multimodal(config)
        else transformers.AutoModelForCausalLM
    )


def _for_text(model: Any, config: Any) -> Any:
    if model.base_model is model and hasattr(model, "model"):  # Llama 4 misnames its backbone
        model.base_model_prefix = "model"
    return drop_towers(model) if _is_only_multimodal(config) else model


def _is_only_multimodal(config: Any) -> bool:
    """As Mistral 3 and Qwen3-VL are: `AutoModelForCausalLM` does not know them."""
    kind = type(config)
    # Emu3 has a causal class, which cannot read the keys of its checkpoints.
    is_causal = kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and config.model_type != "emu3"
    return not is_causal and kind in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        if device.type == "cuda":
            native = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        precision = "bf16" if native else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


def _hub_arguments(source: ModelConfig) -> dict[str, Any]:
    return {"revision": source.revision, "trust_remote_code": source.trust_remote_code}
