"""Loads a transformers model from a Hub id or a folder, with any adapters merged and new tokens added."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from padless.config import ModelConfig
from padless.errors import UserError
from padless.model.classifier import is_classifier, mark_classifier_adapter
from padless.model.lora.merge import AdapterChanges, merge_adapter
from padless.model.lora.nf4 import (
    add_skipped_module_aliases,
    convert_bitsandbytes_layers,
    dequantize_model,
    experts_in_4_bits_error,
    quantize_model,
    require_bitsandbytes,
    stored_nf4_config,
)
from padless.model.multimodal import TextPart, drop_towers
from padless.model.source import adapter_stack, copy_without_quantization, explain_load_errors
from padless.model.vocabulary import add_tokens, embedding_and_head

PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16"}


def load_config(source: ModelConfig) -> Any:
    """Return the transformers config of the model at `source`, or for an adapter, of its base model.

    Raises `UserError` if the model is unsupported. If the adapter is for sequence classification, the
    config's architecture is changed to a classifier.
    """
    config = _stored_config(adapter_stack(source)[0])
    mark_classifier_adapter(config, source)
    return config


def _stored_config(source: ModelConfig) -> Any:
    """Read and validate the transformers config of the model at `source`, which is not an adapter."""
    with explain_load_errors(source):
        config = transformers.AutoConfig.from_pretrained(source.name_or_path, **_hub_kwargs(source))
    quantization = getattr(config, "quantization_config", None)
    if quantization and quantization.get("quant_method") != "mxfp4" and not stored_nf4_config(config):
        raise UserError(
            f"{source.name_or_path} has quantised weights, which padless cannot train unless they are "
            f"bitsandbytes' NF4. Use the unquantised model, and add {source.key('quantize')}=nf4 to load it "
            "in 4 bits."
        )
    if nf4 := stored_nf4_config(config):
        add_skipped_module_aliases(nf4, is_classifier(config))
    if source.quantize or nf4:
        require_bitsandbytes(source.name_or_path)
    if config.is_encoder_decoder:
        raise UserError(
            f"{source.name_or_path} is an encoder-decoder; padless trains causal language models."
        )
    return config


def is_stored_quantized(source: ModelConfig) -> bool:
    """Return whether the base model's files already hold NF4 weights."""
    return bool(stored_nf4_config(_stored_config(adapter_stack(source)[0])))


def is_quantized(source: ModelConfig) -> bool:
    """Return whether the model will be held in NF4, because of its files or of `quantize=nf4`."""
    return bool(source.quantize) or is_stored_quantized(source)


def load_model(source: ModelConfig) -> Any:
    """Load the model onto the CPU. If `source` is an adapter, it is merged into its base model in fp32."""
    return apply_adapters_and_tokens(load_base(source), source, AdapterChanges())


def load_base(source: ModelConfig) -> Any:
    """Load the base model onto the CPU, without adapters. It is quantised if `source.quantize` is set."""
    base = adapter_stack(source)[0]
    config = _stored_config(base)
    is_nf4 = bool(stored_nf4_config(config))
    model = _load_pretrained(base, config)
    if is_nf4:
        convert_bitsandbytes_layers(model, base)
    elif base.quantize:
        quantize_model(model, base.name_or_path)
    return model


def load_with_towers(base: ModelConfig) -> Any:
    """Load a multimodal checkpoint in fp32, including its vision and audio towers."""
    config = _stored_config(base)
    with explain_load_errors(base):
        model = transformers.AutoModelForMultimodalLM.from_pretrained(
            base.name_or_path, config=config, dtype="auto", device_map={"": "cpu"}, **_hub_kwargs(base)
        )
    if stored_nf4_config(config):
        convert_bitsandbytes_layers(model, base)
    return dequantize_model(model)


def apply_adapters_and_tokens(model: Any, source: ModelConfig, changes: AdapterChanges) -> Any:
    """Merge any adapters at `source` into their base `model`, and add the tokens of `source.add_tokens`.

    Both are recorded in `changes`.
    """
    base, *adapters = adapter_stack(source)
    for adapter in adapters:
        text_part = TextPart.find(model, load_config(base))
        model = merge_adapter(model.float(), adapter, text_part, changes)
    if rows := add_tokens(model, source):
        for name in embedding_and_head(model):
            changes.rows[name] |= rows
    return model.requires_grad_(True).eval()  # it stays in eval mode, so dropout is always off


def _load_pretrained(source: ModelConfig, config: Any) -> Any:
    """Call `from_pretrained` in the stored precision, so that the weights are only memory-mapped."""
    options = dict[str, Any]()
    # SDPA cannot cap attention scores, and some versions of transformers drop the cap silently.
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"
    if stored_nf4_config(config):
        options |= {"config": config, "device_map": {"": "cpu"}}  # or bitsandbytes would pick a GPU
    elif getattr(config, "quantization_config", None):  # GPT-OSS's MXFP4, which bf16 holds exactly
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    with explain_load_errors(source), _explain_4_bit_experts(source, config):
        model, loading_info = _auto_class(config).from_pretrained(
            source.name_or_path, dtype="auto", output_loading_info=True, **options, **_hub_kwargs(source)
        )
    model = _prepare_for_text(model, config)
    # A classifier's checkpoint has no LM head, so only its backbone must be complete. The random LM head that
    # it gets is used only by the start-up check.
    backbone = f"{model.base_model_prefix}." if is_classifier(config) else ""
    needed = (name for name in model.state_dict() if name.startswith(backbone))
    if missing := sorted(set(loading_info["missing_keys"]).intersection(needed)):
        raise UserError(
            f"{source.name_or_path} is not a complete causal language model: it lacks {missing[0]}."
        )
    if getattr(model.get_output_embeddings(), "weight", None) is not model.get_input_embeddings().weight:
        model.config.tie_word_embeddings = False  # transformers unties stored tensors that differ
    if hasattr(model.config, "output_router_logits"):
        model.config.output_router_logits = False  # routers.py computes that loss over the whole update
    return model


@contextmanager
def _explain_4_bit_experts(source: ModelConfig, config: Any) -> Iterator[None]:
    """Explain the error that transformers raises when it cannot stack a layer's 4-bit experts."""
    try:
        yield
    except RuntimeError as error:
        if not (stored_nf4_config(config) and "ignore_mismatched_sizes" in str(error)):
            raise
        raise experts_in_4_bits_error(source) from error


def build_meta_model(source: ModelConfig, config: Any) -> Any:
    """Build the unquantised model on the meta device, so that it has shapes but no weights."""
    with explain_load_errors(source), torch.device("meta"):
        model = _auto_class(config).from_config(
            copy_without_quantization(config), trust_remote_code=source.trust_remote_code
        )
    return _prepare_for_text(model, config)


def _auto_class(config: Any) -> Any:
    if _is_only_multimodal(config):
        return transformers.AutoModelForMultimodalLM
    return transformers.AutoModelForCausalLM


def _prepare_for_text(model: Any, config: Any) -> Any:
    """Prepare a newly built model for training on text.

    This corrects Llama 4's `base_model_prefix`, and drops the vision and audio encoders of a model that has
    no text-only class.
    """
    if model.base_model is model and hasattr(model, "model"):  # Llama 4 misnames its backbone
        model.base_model_prefix = "model"
    return drop_towers(model) if _is_only_multimodal(config) else model


def _is_only_multimodal(config: Any) -> bool:
    """Return whether only a multimodal class can load this config, as for Mistral 3 and Qwen3-VL."""
    config_class = type(config)
    # Emu3 has a causal class, which cannot read the keys of its checkpoints.
    is_causal = config_class in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and config.model_type != "emu3"
    return not is_causal and config_class in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Resolve `train.precision` to a dtype. `auto` is bf16 where the hardware supports it, and else fp32."""
    if precision == "auto":
        if device.type == "cuda":
            native = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        precision = "bf16" if native else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


def _hub_kwargs(source: ModelConfig) -> dict[str, Any]:
    return {"revision": source.revision, "trust_remote_code": source.trust_remote_code}
