"""A tiny random model of any family in transformers, made by shrinking the family's default config."""

import copy
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.families.settings import SETTINGS
from tests.tiny import VOCABULARY

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
MULTIMODAL = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
FAMILIES = sorted({*CAUSAL, *MULTIMODAL})
MOST_WEIGHTS = 6_000_000
PADDED_VOCABULARY = VOCABULARY + 20  # a multimodal model's placeholders are among the last 20
WIDTH, HEADS, HEAD_WIDTH = 32, 2, 16
# Longer than the self-check's sequences and shorter than the sweep's, so that only the sweep can see it.
WINDOW = 16
DEPTHS = "(num|n)_(hidden_|decoder_|encoder_)?layers?|(en|de)coder_(num_)?layers|layers|depth|num_blocks"
# The first pattern that matches a whole-number setting's name gives its largest value.
LIMITS = {
    DEPTHS: 2,
    ".*_(layers|depth|layers_per_stack)": 2,
    "vocab_size.*|decoder_vocab_size": PADDED_VOCABULARY,
    "(unpadded|output)_vocab_size": VOCABULARY,
    ".*(vocab|vocab_size|vocab_size_base|codebook_size|num_embeddings)": 32,
    "(sliding_|attention_)?window(_size)?|attention_chunk_size|local_attention": WINDOW,
    "index_topk|indexer_budget": WINDOW,
    "num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts|zero_expert_num": 2,
    "first_k_dense_replace|n_groups?|topk_group|num_expert_group|.*shared_experts": 1,
    ".*_experts": 4,
    ".*(key_value|kv)_heads": 1,
    "index(er)?_(n|num)_heads": 16,  # with few, many keys score 0, and `topk` picks among those at will
    "(mamba|linear)_(n|num|num_value)_heads": 2 * HEADS,
    ".*_heads?(?<!d_head)(?<!dim_head)|num_query_groups|o_groups": HEADS,
    "qk_n?[or]{1,2}pe_head_dim|rotary_dim": HEAD_WIDTH // 2,
    ".*(head_?dim|d_head|dim_head|head_size|kv_channels|d_kv)": HEAD_WIDTH,
    ".*(_rank|d_state|state_size|chunk_size)": 16,
    "mamba_d_ssm|attention_hidden_size": 2 * WIDTH,
    ".*(intermediate|ffn|mlp|feed_forward|expert).*(size|dim).*|d_?ff|d_inner|dim_ff|.*_size_mlp": 48,
    ".*(hidden|embed|embd|emb_|input|output|proj|width|channel).*(size|dim|dimension).*": WIDTH,
    "codebook_dim|adapter_(in|out)_dim": WIDTH,
    "n_embd|d_model|lru_width|.*_channels?|num_filters|block_multiple_of": WIDTH,
}
LEFT_ALONE = "max_window_layers|.*every_n_layers|num_kv_shared_layers|num_nextn_predict_layers"
# For what some default configs leave empty, though the model needs it.
NEEDED = {"head_dim": HEAD_WIDTH, "num_key_value_heads": 1, "num_experts_per_tok": 2, "n_routed_experts": 4}


class NotBuilt(Exception):
    pass


def tiny_config(family):
    default = transformers.AutoConfig.for_model(family)
    return type(default)(**_shrunk(default.to_dict()))


def auto_class(family):
    """Return the class that the family's checkpoints use: the multimodal one, if there is one."""
    return (
        transformers.AutoModelForImageTextToText
        if family in MULTIMODAL
        else transformers.AutoModelForCausalLM
    )


def tiny_family(family):
    auto, config = auto_class(family), tiny_config(family)
    with torch.device("meta"):
        weights = {name: each.numel() for name, each in auto.from_config(config).named_parameters()}
    if sum(weights.values()) > MOST_WEIGHTS:
        raise NotBuilt(f"{max(weights, key=weights.get)} stays huge")
    torch.manual_seed(0)
    model = auto.from_config(tiny_config(family), dtype=torch.float32).eval()
    with torch.no_grad():  # large enough that attention matters, and no gate or gain is left at zero
        for each in model.parameters():
            each.nan_to_num_(0, 0, 0).clamp_(-4, 4).add_(torch.randn_like(each), alpha=0.1)
    return model


def _shrunk(settings):
    depth = next((n for name, n in settings.items() if re.fullmatch(DEPTHS, name) and type(n) is int), None)
    by_layer = {
        name: value
        for name, value in settings.items()
        if isinstance(value, list | tuple) and len(value) == depth and depth > 2
    }
    kept = _one_of_each_kind(by_layer, depth) if by_layer else None
    small = {name: _small(name, value) for name, value in settings.items()}
    if kept:
        small |= {name: [_small(name, value[n]) for n in kept] for name, value in by_layer.items()}
        small |= {name: len(kept) for name in settings if re.fullmatch(DEPTHS, name)}
    if "kv_lora_rank" in small and "num_key_value_heads" in small:  # latent attention has no groups
        small["num_key_value_heads"] = HEADS
    if "qk_rope_head_dim" in small and settings.get("head_dim") == settings["qk_rope_head_dim"]:
        small["head_dim"] = small["qk_rope_head_dim"]
    if settings.get("num_key_value_heads") == settings.get("num_attention_heads", 0):
        small["num_key_value_heads"] = small["num_attention_heads"]
    small.pop("per_layer_config", None)  # it is by layer number, and the config makes it again
    return small | copy.deepcopy(SETTINGS.get(settings.get("model_type"), {}))


def _one_of_each_kind(by_layer, depth):
    """Return the indices of the layers to keep: one of each kind, and at least two."""
    named = [values for values in by_layer.values() if isinstance(values[0], str)] or by_layer.values()
    kinds = [repr([values[n] for values in named]) for n in range(depth)]
    kept = sorted({kinds.index(kind) for kind in kinds})[:4]
    return kept if len(kept) > 1 else [0, 1]


def _small(name, value):
    if isinstance(value, dict) and name.endswith(("config", "encoder", "decoder")):
        return _shrunk(value)
    if name == "eos_token_id":
        return 0
    if name == "is_decoder":  # BERT and its kin are causal only if they are told to be
        return True
    if value is None:
        return NEEDED.get(name)
    if type(value) is not int or re.fullmatch(LEFT_ALONE, name):
        return value
    if name.endswith(("token_id", "token_index")):
        return (
            min(value, 2)
            if name.startswith(("pad", "bos", "decoder"))
            else VOCABULARY + sum(name.encode()) % 20
        )
    limit = next((most for pattern, most in LIMITS.items() if re.fullmatch(pattern, name)), value)
    return PADDED_VOCABULARY if name == "vocab_size" else min(value, limit)
