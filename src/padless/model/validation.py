"""Refuses model settings that cannot work, before any weights are loaded. It runs no validation set.

It never runs the model either: `model/self_check.py` checks the model's outputs.
"""

import shlex
from pathlib import Path
from typing import Any

from safetensors import safe_open

from padless.chat.tokenizer import find_new_tokens
from padless.config import ModelConfig, RunConfig
from padless.errors import UserError
from padless.model.limits import has_vision, why_not_in_4_bits, why_not_trainable
from padless.model.loading import is_stored_quantized
from padless.model.lora.nf4 import stored_nf4_config
from padless.model.source import (
    ADAPTER_CONFIG,
    MERGED_ONTO_NF4,
    NF4_BASE,
    adapter_folder_for,
    adapter_stack,
    explain_load_errors,
    tokenizer_source,
    weight_files,
)
from padless.paths import quote_override


def validate_model_settings(cfg: RunConfig, model_config: Any) -> None:
    """Raise a `UserError` if the run cannot use this model family, `model.quantize` or `model.add_tokens`."""
    name, stored_in_nf4 = cfg.model.name_or_path, stored_nf4_config(model_config)
    if reason := why_not_trainable(model_config):
        raise UserError(f"padless cannot train {name}, a {model_config.model_type} model: {reason}.")
    if cfg.model.train_vision and not has_vision(model_config):
        raise UserError(f"model.train_vision=true needs a vision-language model, and {name} is text-only.")
    if (stored_in_nf4 or cfg.model.quantize) and not (cfg.lora.rank or cfg.eval_only):
        cause = f"{name} has its" if stored_in_nf4 else "model.quantize=nf4 holds the"
        raise UserError(
            f"{cause} weights in 4 bits, where they cannot be trained. Add lora=default, which trains "
            "adapters on top of them."
        )
    if (stored_in_nf4 or cfg.model.quantize) and cfg.lora.use_dora and not cfg.eval_only:
        raise UserError(
            "lora.use_dora cannot go with weights in 4 bits: DoRA rescales the weights, so no later run "
            "could continue from its adapter on the 4-bit base. Use plain LoRA, or an unquantised model."
        )
    # Runs that began before `lora.experts` existed have it as null. They skip this check, so that they can
    # still resume.
    makes_nf4_base = cfg.model.quantize and not cfg.eval_only and cfg.lora.experts is not None
    if makes_nf4_base and (reason := why_not_in_4_bits(model_config)):
        raise UserError(
            f"peft could not load a QLoRA adapter for {name} after training, since {reason}. "
            "Leave model.quantize out."
        )
    if not cfg.engine.is_remote:
        return
    if stored_in_nf4:
        raise UserError(
            f"{name} has its weights in 4 bits, so a vLLM server that loads it cannot receive the trained "
            "weights. Use engine=local, or an unquantised model with model.quantize=nf4."
        )
    if cfg.model.add_tokens and (new := find_new_tokens(tokenizer_source(cfg.model))):
        raise UserError(
            f"model.add_tokens cannot add the token {new[0]!r} to a vLLM server that runs {name}. Use "
            "engine=local, or add the tokens in an sft.py run first and start from that run's model/ "
            "folder."
        )


def refuse_requantization(source: ModelConfig, section: str, may_download: bool = True) -> None:
    """Raise a `UserError` if `source` would quantise the merged model of an earlier QLoRA run.

    That model's weights are 4-bit values plus the adapter's small changes, so quantising would round most of
    the changes away. `section` is the config section to name in the message, such as `model` or `teacher`.
    """
    if not source.quantize:
        return
    folder = Path((base := adapter_stack(source)[0]).name_or_path)
    adapter = _find_qlora_adapter(folder.resolve()) if folder.is_dir() else None
    if not (adapter or ((folder.is_dir() or may_download) and _has_qlora_mark(base))):
        return
    remedy = f"Leave out {section}.quantize, or start from that run's adapter/ folder if it has one."
    if adapter and base == source:
        override = shlex.quote(f"{section}.name_or_path={quote_override(adapter)}")
        remedy = f"Start from its adapter instead, which is not quantised: {override}"
    raise UserError(
        f"{base.name_or_path} was trained with QLoRA, and quantising it again would round off most of what "
        f"it learnt. {remedy}"
    )


def _find_qlora_adapter(model: Path) -> Path | None:
    """Return the adapter that was exported together with the folder `model`, if it is a QLoRA adapter."""
    adapter = adapter_folder_for(model)
    is_run_output = (adapter / ADAPTER_CONFIG).exists() and (model.parent / "run.json").exists()
    if (adapter / NF4_BASE).is_dir() or (is_run_output and _has_nf4_base(adapter)):
        return adapter
    return None


def _has_nf4_base(adapter: Path) -> bool:
    try:
        return is_stored_quantized(ModelConfig(str(adapter)))
    except UserError:  # the adapter's base is gone, which must not stop a run on the merged model
        return False


def _has_qlora_mark(base: ModelConfig) -> bool:
    """Return whether the model's safetensors metadata marks it as a QLoRA run's merged model.

    The mark survives when the model is pushed to the Hub or moved away from its adapter.
    """
    if (file := weight_files(base)[0]).suffix != ".safetensors":
        return False
    with explain_load_errors(base), safe_open(file, "pt") as weights:
        return MERGED_ONTO_NF4.items() <= (weights.metadata() or {}).items()
