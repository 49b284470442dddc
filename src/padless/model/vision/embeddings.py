"""Puts images' features into a language model's forward pass, by hooks that last for one call.

The model is called as if on text, with a stand-in id at each image token. Unlike transformers' own merging,
this accepts any part of an image, and treats a placeholder id that the policy sampled as an ordinary token.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

IMAGES_KEY = "padless_images"  # the keyword argument under which `Scorer` takes an `ImageEmbeddings`


class ImageEmbeddings(NamedTuple):
    """The image tokens of one forward pass."""

    positions: Tensor  # [image tokens] ascending indices into the flattened `input_ids`
    features: Tensor  # [image tokens, layers, hidden]


def stand_in_id(config: Any) -> int:
    """Return the id that the model is fed for an image token. Only Gemma 4's per-layer embeddings read it."""
    text = config.get_text_config()
    return (text.pad_token_id or 0) if getattr(text, "hidden_size_per_layer_input", None) else 0


def token_types(model: Any, input_ids: Tensor, image_positions: Tensor) -> dict[str, Tensor]:
    """Return the keyword argument that marks image tokens for the model's attention mask, if it takes one."""
    accepted = inspect.signature(model.base_model.forward).parameters
    for name in ("mm_token_type_ids", "token_type_ids"):
        if name in accepted:
            return {
                name: input_ids.new_zeros(input_ids.numel())
                .index_fill_(0, image_positions, 1)
                .view_as(input_ids)
            }
    return {}


@contextmanager
def embed_images(model: Any, images: ImageEmbeddings) -> Iterator[None]:
    """Make `model`'s forward pass use the images' features."""
    positions, features = images

    def replace_embeddings(_: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output.flatten(0, 1).index_copy(0, positions, features[:, 0].to(output.dtype)).view_as(output)

    def add_deeper_layers(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        rows_and_width = kwargs["inputs_embeds"].shape[:2]
        mask = positions.new_zeros(rows_and_width.numel(), dtype=torch.bool).index_fill_(0, positions, True)
        deeper = {
            "visual_pos_masks": mask.view(rows_and_width),
            "deepstack_visual_embeds": features.unbind(1)[1:],
        }
        return args, kwargs | deeper

    with ExitStack() as hooks:
        hooks.enter_context(model.get_input_embeddings().register_forward_hook(replace_embeddings))
        if features.shape[1] > 1:
            hooks.enter_context(
                model.get_decoder().register_forward_pre_hook(add_deeper_layers, with_kwargs=True)
            )
        yield
