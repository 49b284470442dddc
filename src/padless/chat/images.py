"""Carries images through the chat template and the tokenizer.

Inside padless a message's content is always a string, in which an image is a marker (`images/identity.py`).
"""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from padless.batch import Messages, Tokens
from padless.chat.messages import SENTINEL
from padless.errors import UserError
from padless.images.identity import MARKER, MARKER_START, image_token_ids, is_marked, marked_keys, marker
from padless.images.processor import ImageProcessor, ImageShape, TextOnlyModel
from padless.images.sources import ImageURL, fetch_image, find_source
from padless.images.store import ImageStore

_SPELLED_TAG = f"{SENTINEL}xtagx"  # stands in for a tag such as `<image>` in a message's own text


def has_marker(messages: Messages) -> bool:
    """Return whether any message holds an image."""
    for message in messages:  # not `any`, which is slower, since every render of text passes here too
        text = message.get("content")
        if isinstance(text, str) and MARKER_START in text and is_marked(text):
            return True
    return False


def to_parts(content: str, image_part: Callable[[int], dict[str, Any]]) -> list[dict[str, Any]]:
    """Split a message's content into text parts and image parts. `image_part` makes the latter from a key."""
    pieces = MARKER.split(content)  # texts, with an image's key between each two
    return [
        image_part(int(piece, 16)) if index % 2 else {"type": "text", "text": piece}
        for index, piece in enumerate(pieces)
        if piece
    ]


class ChatImages:
    """A run's images and its model's image processor, which is loaded when the first image needs it.

    Attributes:
        refusal: Why this run must not be shown images, if its start-up check found a reason.
    """

    def __init__(
        self, load_processor: Callable[[], ImageProcessor] | None = None, fetch: bool = False
    ) -> None:
        self.store, self._load_processor, self._fetch = ImageStore(), load_processor, fetch
        self.refusal: str | None = None

    @cached_property
    def processor(self) -> ImageProcessor:
        if not self._load_processor:
            raise TextOnlyModel("This model has no image processor, so it cannot be shown images.")
        return self._load_processor()

    @cached_property
    def are_supported(self) -> bool:
        """Whether the model is a vision-language model."""
        try:
            return bool(self.processor)
        except TextOnlyModel:
            return False

    def require_support(self) -> ImageProcessor:
        """Return the processor, or raise if the model cannot be shown images."""
        if self.refusal:
            raise UserError(f"This run cannot show its model an image: {self.refusal}.")
        return self.processor

    def mark(self, value: Any, folder: Path | None = None) -> str:
        """Store an image that arrives during the run, and return its marker. Undo it with `store.release`.

        `value` is a content part, a PIL image, a file's bytes, base64, a URL or a path. A relative path
        starts from `folder`. Without a `folder`, local files are refused, as an HTTP request's must be.
        """
        processor, source = self.require_support(), find_source(value, folder)
        key = self.store.add(fetch_image(source, self._fetch) if isinstance(source, ImageURL) else source)
        try:
            processor.shape(self.store[key].size)
        except UserError:
            self.store.release(key)
            raise
        return marker(key)

    def unmark(self, value: Any, as_image: Callable[[int], Any] | None = None) -> Any:
        """Return messages, a row or any nested value with images in place of markers, for a user's code.

        A message's content becomes a list of parts, with `{"type": "image", "image": ...}` for each image.
        Any other string that is one marker becomes the image itself. `as_image` makes an image from its key,
        and by default gives a PIL image.
        """
        convert = as_image or self.store.open

        def visit(value: Any, is_content: bool = False) -> Any:
            if isinstance(value, dict):
                return {key: visit(item, key == "content") for key, item in value.items()}
            if isinstance(value, list):
                return list(map(visit, value))
            if not (isinstance(value, str) and is_marked(value)):
                return value
            if not all(key in self.store for key in marked_keys(value)):  # a column's text spells a marker
                return value
            parts = to_parts(value, lambda key: {"type": "image", "image": convert(key)})
            return parts if is_content or len(parts) > 1 else parts[0]["image"]

        return visit(value)

    def find_image_token(self, text: str) -> str | None:
        """Return a token that transformers takes for an image, such as `<image>`, if the text spells one."""
        return next((token for token in (self.processor.tag, self._placeholder) if token in text), None)

    def shape(self, key: int) -> ImageShape:
        """Return how an image appears in the model's input."""
        return self.processor.shape(self.store[key].size)

    def render(self, messages: Messages, apply_template: Callable[[Messages], str]) -> str:
        """Apply the chat template with each image as a content part, and put the markers in its text."""
        keys, with_parts, tag = [], [], self.processor.tag
        for message in _replace_text(messages, tag, _SPELLED_TAG):  # as in a reply that the policy sampled
            if has_marker([message]):
                keys += marked_keys(message["content"])
                message = message | {"content": to_parts(message["content"], lambda _: {"type": "image"})}
            with_parts.append(message)
        first, *rest = apply_template(with_parts).split(tag)
        if len(rest) != len(keys):
            raise ValueError(f"it writes {tag} {len(rest)} times for {len(keys)} images")
        marked = first + "".join(marker(key) + text for key, text in zip(keys, rest))
        return marked.replace(_SPELLED_TAG, tag)

    def encode(self, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        """Tokenise rendered text that has images, and give each image's tokens their own ids."""
        placeholder_id, (first, *rest) = self.require_support().placeholder_id, MARKER.split(text)
        # A placeholder that the text itself spells stays an ordinary token.
        own_ids = [np.full(first.count(self._placeholder), placeholder_id)]
        for key, after in zip(marked_keys(text), rest[1::2]):
            own_ids.append(image_token_ids(key, self.shape(key).num_tokens))
            own_ids.append(np.full(after.count(self._placeholder), placeholder_id))
        ids: Tokens = np.array(encode(MARKER.sub(lambda match: self.shape(int(match[1], 16)).text, text)))
        ids[ids == placeholder_id] = np.concatenate(own_ids)
        return ids.tolist()

    @cached_property
    def _placeholder(self) -> str:
        return self.processor.processor.tokenizer.convert_ids_to_tokens(self.processor.placeholder_id)


class TeacherImages(ChatImages):
    """A student's images with the processor of its teacher, which must give them the same tokens."""

    def __init__(self, student: ChatImages, load_processor: Callable[[], ImageProcessor]) -> None:
        super().__init__(load_processor)
        self.store, self._student = student.store, student

    def shape(self, key: int) -> ImageShape:
        width, height = size = self.store[key].size
        shape, wanted = self.require_support().shape(size), self._student.shape(key)
        if shape.text != wanted.text:
            raise UserError(
                f"The teacher's processor gives an image of {width} x {height} pixels other tokens than the "
                f"student's: {shape.num_tokens:,} image tokens against {wanted.num_tokens:,}. Make their "
                "settings equal with data.image_kwargs, or use a teacher with the student's processor."
            )
        return shape


def _replace_text(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {_replace_text(key, old, new): _replace_text(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_text(item, old, new) for item in value]
    return value.replace(old, new) if isinstance(value, str) else value
