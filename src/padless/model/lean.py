"""A Llama-shaped block's forward pass, on the block's own layers but with less work between them.

It runs only where padless's attention does, and only on a model that passes the self-check with it.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from padless.model.attention import NAME, Attender, Options
from padless.model.blocks import blocks
from padless.model.limits import attention_windows
from padless.model.norms import rms_norm

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
PLACES = "padless_places"  # the model's argument for the flat positions whose output is wanted


def can_be_lean(model: Any) -> bool:
    """A model's own code may differ from its family's in ways that a short probe does not reach."""
    return model.config.model_type in FAMILIES and type(model).__module__.startswith("transformers.models.")


def set_lean(model: Any, lean: bool) -> None:
    """Call it before LoRA, checkpointing or compiling, which copy or wrap what it replaces."""
    layers = blocks(model)
    forwards = {
        block: partial(_block, block, window, block is layers[-1])
        for block, window in zip(layers, attention_windows(model.config), strict=True)
    }
    forwards |= {part: partial(_norm, part) for part in model.modules() if hasattr(part, "variance_epsilon")}
    for part, forward in forwards.items():
        if lean:
            vars(part)["forward"] = forward
        else:
            vars(part).pop("forward", None)


def _norm(norm: Any, states: Tensor) -> Tensor:
    return rms_norm(states, norm.weight, norm.variance_epsilon)


def _block(block: Any, window: int | None, last: bool, states: Tensor, **given: Any) -> Tensor:
    """`[rows, width, hidden]` to the same. Given places, the last block returns `[1, places, hidden]`."""
    if NAME not in given:
        return type(block).forward(block, states, **given)
    attended = _attend(
        block.self_attn, block.input_layernorm(states), given["position_embeddings"], given[NAME], window
    )
    if last and (places := given.get(PLACES)) is not None:
        # No later layer reads the other positions, which are most of a long prompt.
        states, attended = (each.flatten(0, 1).index_select(0, places)[None] for each in (states, attended))
    states = states + block.self_attn.o_proj(attended)
    return states + block.mlp(block.post_attention_layernorm(states))


def _attend(
    layer: Any, states: Tensor, angles: tuple[Tensor, Tensor], attend: Attender, window: int | None
) -> Tensor:
    heads = (*states.shape[:2], -1, layer.head_dim)
    query, key, value = (part(states).view(heads) for part in (layer.q_proj, layer.k_proj, layer.v_proj))
    if hasattr(layer, "q_norm"):
        query, key = layer.q_norm(query), layer.k_norm(key)
    cos, sin = angles[0].unsqueeze(2), angles[1][..., None, : layer.head_dim // 2]
    query, key = rotate(query, cos, sin), rotate(key, cos, sin)
    options = Options(layer.scaling, window)
    return attend(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), options).flatten(2)


def rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE on `[rows, width, heads, dim]`. `sin` covers half of `dim`: both halves have the same angles."""
    return (_Rotation.apply if torch.is_grad_enabled() else _rotated)(states, cos, sin)


def _rotated(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    result = states * cos
    (first, second), (new_first, new_second) = states.chunk(2, -1), result.chunk(2, -1)
    new_first.addcmul_(second, sin, value=-1)
    new_second.addcmul_(first, sin)
    return result


class _Rotation(torch.autograd.Function):
    """The gradient of a rotation is the rotation back."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(states, cos, sin)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotated(gradient, cos, -sin), None, None
