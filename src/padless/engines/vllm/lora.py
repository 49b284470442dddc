"""Whether to start a server with LoRA. Without it, a run sends merged weights."""

import re
from typing import Any

from padless.config import RunConfig
from padless.errors import UserError
from padless.model.heads import Policy
from padless.model.lora.adapted_tensors import named_adapted_tensors
from padless.model.lora.nf4 import nf4_layers
from padless.model.source import adapter_stack
from padless.parallel.fsdp import ParallelModel

RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # that --max-lora-rank takes
# vLLM 0.36 runs these, and does not start with --enable-lora.
WITHOUT_LORA = (
    *("Bloom", "Cohere2Moe", "DeepseekV32", "DeepseekV4", "Dory", "Dots3Note", "Ergo", "Falcon", "Flint"),
    *("Gemma3n", "GlmMoeDsa", "GPT2", "HrmText", "KimiLinear", "Mamba2", "MiMoV2Flash", "Zamba2", "Zaya"),
)
ENDINGS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
EMBEDDINGS = ("embed_tokens", "lm_head")


def max_lora_rank(rank: int) -> int:
    return next(allowed for allowed in RANKS if allowed >= rank)


def why_no_lora_server(
    cfg: RunConfig, model_config: Any, fp32_on_gpu: bool, data_parallel: bool
) -> str | None:
    lora = cfg.lora
    targets = lora.target_modules if isinstance(lora.target_modules, list) else []
    ends = [name for name in (*targets, *lora.modules_to_save) if name.endswith(EMBEDDINGS)]
    if len(ends) == 1 and getattr(model_config, "tie_word_embeddings", False):
        raise UserError(
            f"LoRA trains {ends[0]} apart from the tensor that it is tied to, which vLLM cannot take. "
            "Leave it out. lora.tokens trains single tokens' rows."
        )
    if len(adapter_stack(cfg.model)) > 1:
        return "the run starts from an adapter"
    if cfg.model.quantize:
        return "its base is not quantised as the run's is"
    if lora.modules_to_save or cfg.model.add_tokens or lora.tokens not in ("auto", []):
        return "vLLM's adapters hold no lora.modules_to_save or lora.tokens"
    if any(name.endswith(EMBEDDINGS) for name in targets):
        return "the embedding or the head is adapted"
    if lora.rank > RANKS[-1]:
        return f"vLLM's largest rank is {RANKS[-1]}"
    if fp32_on_gpu:
        return "vLLM's LoRA kernels take no fp32 on a GPU"
    if model_config.get_text_config().model_type == "llama4_text":
        return "vLLM reorders Llama 4's attention weights, but not an adapter's"
    refused = {name + ending for name in WITHOUT_LORA for ending in ENDINGS}
    if names := refused & set(model_config.architectures or ()):
        return f"vLLM has no LoRA for {min(names)}"
    if data_parallel and getattr(model_config.get_text_config(), "num_experts_per_tok", None):
        return "a data-parallel mixture of experts loads no adapter while it runs"
    return None


# Layers that keep their names in vLLM's models. Elsewhere it may refuse an adapter, or pass over it without
# a word, as it does on a tied embedding and head.
_ADAPTABLE = re.compile(
    r".*\.(self_attn\.(q|k|v|o|qkv)_proj|mlp\.(gate|up|down|gate_up)_proj"
    r"|linear_attn\.(in_proj_(qkv|z|b|a|qkvz|ba)|out_proj))\.weight"
)


def why_no_adapter(weights: ParallelModel[Policy]) -> str | None:
    """Of a LoRA run."""
    model = weights.module.model
    if getattr(model, "has_merged_adapter", False):
        return "the run starts from another adapter"
    if nf4_layers(model):
        return "the server's base is not quantised as the run's is"
    if model.config.model_type == "llama4_text":
        return "vLLM reorders Llama 4's attention weights, but not an adapter's"
    weights.release()
    for each in named_adapted_tensors(model):
        if each.rows:
            return "vLLM's adapters hold no token rows"
        if each.tensor.requires_grad:
            return "vLLM's adapters hold no lora.modules_to_save"
        if each.adapters and not _ADAPTABLE.fullmatch(each.name):
            return f"vLLM might ignore an adapter on {each.name.removesuffix('.weight')}"
    return None
