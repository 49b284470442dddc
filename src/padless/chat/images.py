"""Carries images through the chat template and the tokenizer.

Inside padless a message's content is always a string, in which an image is a marker (`images/identity.py`).
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from padless.batch import Messages, Tokens
from padless.errors import UserError
from padless.images.identity import MARKER, MARKER_START, image_token_ids, marked_keys, marker
from padless.images.processor import ImageProcessor, ImageShape
from padless.images.store import ImageStore


def has_marker(messages: Messages) -> bool:
    """Return whether any message holds an image."""
    return any(
        isinstance(text := message.get("content"), str) and MARKER_START in text for message in messages
    )


def to_parts(content: str, image_part: Callable[[int], dict[str, Any]]) -> list[dict[str, Any]]:
    """Split a message's content into text parts and image parts. `image_part` makes the latter from a key."""
    pieces = MARKER.split(content)  # texts, with an image's key between each two
    return [
        image_part(int(piece, 16)) if index % 2 else {"type": "text", "text": piece}
        for index, piece in enumerate(pieces)
        if piece
    ]


class ChatImages:
    """A run's images and its model's image processor, which is loaded when the first image needs it."""

    def __init__(self, load_processor: Callable[[], ImageProcessor] | None = None) -> None:
        self.store, self._load_processor = ImageStore(), load_processor

    @cached_property
    def processor(self) -> ImageProcessor:
        if not self._load_processor:
            raise UserError("This model has no image processor, so it cannot be shown images.")
        return self._load_processor()

    def shape(self, key: int) -> ImageShape:
        """Return how an image appears in the model's input."""
        return self.processor.shape(self.store[key].size)

    def render(self, messages: Messages, apply_template: Callable[[Messages], str]) -> str:
        """Apply the chat template with each image as a content part, and put the markers in its text."""
        keys, with_parts = [], []
        for message in messages:
            if has_marker([message]):
                keys += marked_keys(message["content"])
                message = message | {"content": to_parts(message["content"], lambda _: {"type": "image"})}
            with_parts.append(message)
        first, *rest = apply_template(with_parts).split(self.processor.tag)
        if len(rest) != len(keys):
            raise ValueError(f"it writes {self.processor.tag} {len(rest)} times for {len(keys)} images")
        return first + "".join(marker(key) + text for key, text in zip(keys, rest))

    def encode(self, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        """Tokenise rendered text that has images, and give each image's tokens their own ids."""
        keys = marked_keys(text)
        ids: Tokens = np.array(encode(MARKER.sub(lambda match: self.shape(int(match[1], 16)).text, text)))
        own_ids = [image_token_ids(key, self.shape(key).num_tokens) for key in keys]
        ids[ids == self.processor.placeholder_id] = np.concatenate(own_ids)
        return ids.tolist()
