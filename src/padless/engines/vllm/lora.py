"""Decides whether a LoRA run can send vLLM its adapter. If it cannot, it sends merged weights."""

import re
from typing import Any

from padless.config import LoraConfig, ModelConfig, RunConfig
from padless.errors import UserError
from padless.model.fsdp import ParallelModel
from padless.model.heads import Policy
from padless.model.lora.adapted_tensors import named_adapted_tensors
from padless.model.source import adapter_stack

LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the values that --max-lora-rank takes
# vLLM 0.36 runs these architectures, but fails to start them with --enable-lora.
WITHOUT_LORA = (
    *("Bloom", "Cohere2Moe", "DeepseekV32", "DeepseekV4", "Dory", "Dots3Note", "Ergo", "Falcon", "Flint"),
    *("Gemma3n", "GlmMoeDsa", "GPT2", "HrmText", "KimiLinear", "Mamba2", "MiMoV2Flash", "Zamba2", "Zaya"),
)
ARCHITECTURE_SUFFIXES = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
EMBEDDINGS = ("embed_tokens", "lm_head")
# The layers that have the same names in vLLM as in transformers. On other layers vLLM may refuse an adapter
# or silently ignore it, as it does on a tied embedding and LM head.
_ADAPTABLE = re.compile(
    r".*\.(self_attn\.(q|k|v|o|qkv)_proj|mlp\.(gate|up|down|gate_up)_proj"
    r"|linear_attn\.(in_proj_(qkv|z|b|a|qkvz|ba)|out_proj))\.weight"
)


def max_lora_rank(rank: int) -> int:
    """Return the smallest --max-lora-rank that allows an adapter of this rank."""
    return next(allowed for allowed in LORA_RANKS if allowed >= rank)


def why_no_adapter(source: ModelConfig, lora: LoraConfig, model_config: Any) -> str | None:
    """Return why a LoRA run's settings rule out sending an adapter to any server, or None if they do not."""
    if len(adapter_stack(source)) > 1:
        return "the run starts from another adapter"
    if source.train_vision:
        return "the vision tower is trained in full"
    if lora.use_dora:
        return "vLLM has no DoRA"
    if source.quantize:
        return "the server's base model is not quantised as the run's is"
    if source.add_tokens:
        return "vLLM's adapters hold no token rows, which LoRA trains for model.add_tokens"
    if lora.modules_to_save or lora.tokens not in ("auto", []):
        return "vLLM's adapters hold no lora.modules_to_save or lora.tokens"
    if any(name.endswith(EMBEDDINGS) for name in _listed_targets(lora)):
        return "the embedding or the head is adapted"
    if model_config.get_text_config().model_type == "llama4_text":
        return "vLLM reorders Llama 4's attention weights, but not an adapter's"
    if _has_experts(model_config) and lora.experts and lora.target_modules == "all-linear":
        return "vLLM might ignore an adapter on the experts, which lora.experts=false leaves out"
    return None


def why_no_lora_server(
    cfg: RunConfig, model_config: Any, fp32_on_gpu: bool, data_parallel: bool
) -> str | None:
    """Return why a LoRA run's server should start without --enable-lora, or None if it should have it."""
    lora = cfg.lora
    trained = [name for name in (*_listed_targets(lora), *lora.modules_to_save) if name.endswith(EMBEDDINGS)]
    if len(trained) == 1 and getattr(model_config, "tie_word_embeddings", False):
        raise UserError(
            f"This model ties its embedding to its LM head, but LoRA trains {trained[0]} apart from the "
            "other, which vLLM cannot load. Remove it from lora.target_modules and lora.modules_to_save. "
            "To train single tokens' embeddings, use lora.tokens."
        )
    if reason := why_no_adapter(cfg.model, lora, model_config):
        return reason
    if lora.rank > LORA_RANKS[-1]:
        return f"vLLM's largest rank is {LORA_RANKS[-1]}"
    if fp32_on_gpu:
        return "vLLM's LoRA kernels do not support fp32 on a GPU"
    unsupported = {name + suffix for name in WITHOUT_LORA for suffix in ARCHITECTURE_SUFFIXES}
    if names := unsupported & set(model_config.architectures or ()):
        return f"vLLM has no LoRA for {min(names)}"
    if data_parallel and _has_experts(model_config):
        return "a data-parallel mixture of experts cannot load an adapter while it runs"
    return None


def find_unservable_tensor(weights: ParallelModel[Policy]) -> str | None:
    """Describe the first trained tensor that a vLLM adapter cannot hold, or return None if there is none.

    This inspects the model, because the LoRA config does not show everything, such as the layers that
    `all-linear` has matched.
    """
    weights.release()
    for adapted in named_adapted_tensors(weights.module.model):
        if adapted.rows:
            return "vLLM's adapters hold no token rows"
        if adapted.tensor.requires_grad:
            return "vLLM's adapters hold no lora.modules_to_save"
        if adapted.adapters and not _ADAPTABLE.fullmatch(adapted.name):
            return f"vLLM might ignore an adapter on {adapted.name.removesuffix('.weight')}"
    return None


def _listed_targets(lora: LoraConfig) -> list[str]:
    return lora.target_modules if isinstance(lora.target_modules, list) else []


def _has_experts(model_config: Any) -> bool:
    return bool(getattr(model_config.get_text_config(), "num_experts_per_tok", None))
