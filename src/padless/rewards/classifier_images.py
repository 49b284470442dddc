"""Shows a dialogue's images to a multimodal reward model, through that model's own processor and tower."""

import inspect
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from padless.batch import Messages
from padless.chat.images import ChatImages
from padless.chat.special_tokens import SpecialTokenEscaper
from padless.config import ModelConfig
from padless.errors import UserError
from padless.images.identity import marked_keys, to_placeholders
from padless.images.processor import load_image_processor
from padless.images.store import ImageStore


def sees_images(model: Any) -> bool:
    """Return whether a transformers classifier has a vision tower."""
    return hasattr(model.base_model, "get_image_features")


class ImageClassifier:
    """Runs a classifier on one dialogue with images at a time.

    `store` has the images, and `delimiters` are the special tokens that stay plain text inside messages.
    """

    def __init__(
        self, model: Any, tokenizer: Any, source: ModelConfig, store: ImageStore, delimiters: Any
    ) -> None:
        self._model, self._name = model, source.name_or_path
        self._images = ChatImages(partial(load_image_processor, source, tokenizer, {}))
        self._images.store, processor = store, self._images.processor
        # transformers takes every placeholder for a token of an image, even one that a reply spells.
        tokens = {*delimiters, processor.tag, tokenizer.convert_ids_to_tokens(processor.placeholder_id)}
        self.escaper = SpecialTokenEscaper(tokens, getattr(tokenizer, "backend_tokenizer", None))
        self._encode_images = lru_cache(1)(self._run_tower)  # a prompt's completions come one after another

    def render(self, messages: Messages, apply_template: Callable[[Messages], str]) -> str:
        """Return the text of messages that `escaper` has escaped, with a marker for each image."""
        try:
            return self._images.render(messages, apply_template)
        except ValueError as error:
            raise UserError(
                f"The chat template of the reward model {self._name} drops images: {error}."
            ) from None

    @torch.no_grad()
    def logits(self, text: str, max_length: int) -> Tensor:
        """Return the `[1, labels]` logits of a text from `render`."""
        ids = np.array(self._images.encode(text, self.escaper.encode))[None]
        if ids.size > max_length:
            raise UserError(
                f"A dialogue with images has {ids.size:,} tokens, and the reward model {self._name} takes "
                f"{max_length:,}. Images cannot be cut off, so use fewer or smaller ones."
            )
        inputs, type_names = self._encode_images(tuple(marked_keys(text)))
        per_token = dict.fromkeys(type_names, ids < 0) | {"attention_mask": np.ones_like(ids)}
        per_token["input_ids"] = to_placeholders(ids, self._images.processor.placeholder_id)
        tensors = {name: torch.tensor(x, device=self._model.device).long() for name, x in per_token.items()}
        return self._model(**inputs, **tensors, use_cache=False).logits.float().cpu()

    def _run_tower(self, keys: tuple[int, ...]) -> tuple[dict[str, Any], list[str]]:
        """Return the model's arguments for these images, and the names of those that mark their tokens."""
        model, processor = self._model, self._images.processor
        images = list(map(self._images.store.open, keys))
        tensors = processor.processor(text=[processor.tag * len(keys)], images=[images], return_tensors="pt")
        tensors = tensors.to(model.device, model.dtype)
        tower = model.base_model.get_image_features
        pixels = {name: tensors[name] for name in inspect.signature(tower).parameters if name in tensors}
        inputs = {name: value for name, value in pixels.items() if name != "pixel_values"}
        inputs["mm_encoder_outputs"] = {"image": tower(**pixels, return_dict=True)}
        return inputs, [name for name in tensors if name.endswith("token_type_ids")]
