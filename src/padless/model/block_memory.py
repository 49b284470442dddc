"""What one block keeps of a token for its backward pass, estimated from the model's config."""

from importlib.util import find_spec
from typing import Any

from padless.kernels.recurrent.checks import PACKAGES
from padless.kernels.recurrent.recurrences import DeltaRule


def block_bytes(text: Any, itemsize: int, compiled: bool) -> int:
    """`text` is the text config. The factors follow what traces on the meta device saved.

    A compiled block keeps little more than what its matrix products read and write. In eager mode its norms,
    of queries and keys too, keep fp32 copies beside that.
    """
    hidden, inner = text.hidden_size, _mlp_width(text)
    queries = attention_width(text, "num_attention_heads") or hidden
    if compiled:
        values = 4 * hidden + 3 * (queries + attention_width(text, "num_key_value_heads") + inner)
    else:
        values = 12 * hidden + 6 * queries + 4 * inner
    return itemsize * values + _plain_delta_rule_bytes(text)


def _mlp_width(text: Any) -> int:
    """Each expert that a token goes to also keeps a copy of the token, and its own output."""
    sizes = (getattr(text, name, None) for name in ("moe_intermediate_size", "intermediate_size"))
    inner = next((size for size in sizes if isinstance(size, int)), 4 * text.hidden_size)
    experts = getattr(text, "num_experts", None) or getattr(text, "num_local_experts", None)
    top_k = getattr(text, "num_experts_per_tok", None) if experts else None
    return top_k * (inner + 2 * text.hidden_size // 3) if isinstance(top_k, int) else inner


def _plain_delta_rule_bytes(text: Any) -> int:
    """What gated DeltaNet keeps of a token in fp32 without its kernel package, averaged over the layers."""
    if not hasattr(text, "linear_num_value_heads") or find_spec(PACKAGES[DeltaRule][0]):
        return 0
    width = text.linear_num_value_heads * text.linear_value_head_dim
    return 80 * width * text.layer_types.count("linear_attention") // len(text.layer_types)


def attention_width(text: Any, counted_by: str) -> int:
    """Of a token's queries or keys, averaged over the layers, since Gemma 4's differ."""
    widths = []
    for layer in text.per_layer_config if getattr(text, "is_heterogeneous", False) else [text]:
        heads = getattr(layer, "num_attention_heads", 0)
        dim = getattr(layer, "head_dim", None) or text.hidden_size // max(heads, 1)
        widths.append((getattr(layer, counted_by, None) or heads) * dim)
    return sum(widths) // len(widths)
