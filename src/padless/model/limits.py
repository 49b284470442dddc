"""Reads from a model's config the limits on how it can be trained, such as its context length.

Running the model on test sequences at start-up would not reveal these limits, because those sequences are
short. Each `why_not_*` function returns the reason for a limit, as a clause for an error message, or None.
"""

from typing import Any, Literal

# Values of a config's `layer_types`. A "hybrid" layer has both attention and a recurrence.
ATTENDING = {"full_attention", "sliding_attention", "hybrid"}
STATELESS = {"mlp", "moe"}
STATEFUL = {"conv", "linear_attention", "hybrid"}
# The layer type "linear_attention" covers many kinds of recurrence. These config keys identify those that
# padless implements: short convolutions, gated DeltaNet and Mamba2.
KNOWN_RECURRENCES = ("conv_L_cache", "linear_num_value_heads", "mamba_n_heads", "mamba_num_heads")
# Model families that would pass the start-up check, but then fail in training or give other results than in
# transformers.
UNTRAINABLE = {
    "diffusion_gemma_text": "it is a diffusion model, which does not predict the next token",
    "prophetnet": "a token's logits depend on the length of its row, so padding would change them",
    "reformer": "it has a backward pass only in training mode, which would turn dropout on",
}
_NEEDS_MIXED = "it needs some weights in fp32, and padless holds all of a model's weights in one precision"
FP32_ONLY = {
    "inkling2_loop_text": _NEEDS_MIXED,
    "inkling2_text": _NEEDS_MIXED,
    "xlstm": "its forward pass in transformers mixes fp32 states with bf16 inputs",
}
NOT_IN_4_BITS = {
    "ergo": "its layers cast activations to their weights' type, which is then bytes",
    "llama4_text": "transformers then expects its experts as separate layers",
    "rwkv": "transformers fails to rescale its quantised weights",
    "zamba": "its layers share weights",
    "zamba2": "its layers share weights",
}


def why_not_in_4_bits(config: Any) -> str | None:
    return NOT_IN_4_BITS.get(config.get_text_config().model_type)


def why_not_in_bf16(config: Any) -> str | None:
    return FP32_ONLY.get(config.get_text_config().model_type)


def why_not_trainable(config: Any) -> str | None:
    config = config.get_text_config()
    if not hasattr(config, "hidden_size"):
        return "its config has no hidden_size, so it is not a plain stack of transformer blocks"
    return UNTRAINABLE.get(config.model_type)


def context_length(config: Any) -> int | None:
    """Return the model's maximum sequence length, or None if it has no limit.

    This is less than `max_position_embeddings` if a longer sequence's output would depend on the rest of its
    batch, as with LongRoPE.
    """
    config = config.get_text_config()
    # In a sequence longer than `keep_window_size`, Doge attends only to its top-scoring keys, and padding
    # would change how it breaks ties.
    names = ("max_position_embeddings", "max_seq_len", "keep_window_size")
    limits = [getattr(config, name, None) for name in names]
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        # Past its original length, LongRoPE picks its frequencies by the longest sequence in the microbatch.
        # Dynamic RoPE does so only past max_position_embeddings, which is a limit already.
        if parameters.get("rope_type") == "longrope":
            limits.append(parameters["original_max_position_embeddings"])
    return min((limit for limit in limits if limit and limit > 0), default=None)


def depends_on_row_position(config: Any) -> bool:
    """Return whether a token's output depends on its index in `input_ids`, not only on its position id.

    Llama 4's chunked attention is an example.
    """
    config = config.get_text_config()
    return any(getattr(config, name, None) for name in ("attention_chunk_size", "attn_temperature_tuning"))


def why_not_packable(config: Any) -> str | None:
    """Return why this model cannot be given packed sequences, or None if it can."""
    if depends_on_row_position(config):
        return "its attention works in fixed chunks of the input, which packing would shift"
    config = config.get_text_config()
    if other := unknown_layer_types(config):
        return f"its {min(other)} layers would carry state from one sequence into the next"
    if getattr(config, "alibi", False) or config.model_type in ("bloom", "mpt"):
        return "its ALiBi biases depend on a token's index in the input, which packing would shift"
    if not hasattr(config, "num_attention_heads"):
        return "it is recurrent, and would carry state from one sequence into the next"
    return None


def unknown_layer_types(config: Any) -> set[str]:
    """Return the config's `layer_types` that padless cannot run on packed sequences."""
    layer_types = set(getattr(config, "layer_types", None) or ())
    other = layer_types - (ATTENDING - STATEFUL) - STATELESS
    is_known_hybrid = any(hasattr(config, name) for name in KNOWN_RECURRENCES) and layer_types & ATTENDING
    return other - STATEFUL if is_known_hybrid else other


def has_unknown_recurrence(config: Any) -> bool:
    """Return whether the model carries a recurrent state that padless does not compute itself."""
    config = config.get_text_config()
    return bool(unknown_layer_types(config) & STATEFUL) or not hasattr(config, "num_attention_heads")


def has_vision(config: Any) -> bool:
    """Return whether the model is a vision-language model."""
    return bool(getattr(config, "vision_config", None))


def bidirectional_layers(config: Any) -> Literal["all", "windowed"] | None:
    """Return in which layers an image's tokens also attend to its later tokens, or None if in none.

    Such an image must be computed in one microbatch. A family that is missing here fails the start-up check
    of images in packed rows, and is trained in padded rows under transformers' own mask.
    """
    if config.model_type == "gemma3":
        return "all"
    if config.model_type == "gemma4" and config.get_text_config().use_bidirectional_attention == "vision":
        return "windowed"
    return None


def attention_windows(config: Any) -> list[int | None]:
    """Return each attention layer's sliding window in tokens, with None for full attention."""
    config = config.get_text_config()
    window = getattr(config, "sliding_window", None) or None
    if kinds := getattr(config, "layer_types", None):
        return [window if kind == "sliding_attention" else None for kind in kinds if kind in ATTENDING]
    return [window] * config.num_hidden_layers
