"""How images cross the pipe between the trainer and the worker: as encoded files, and only if they are used.

A run without images imports no imaging library here.
"""

import io
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

MAX_RESULT_BYTES = 64 << 20  # of all the image files that one call returns
MAX_RESULT_IMAGES = 500
CACHED_FILES = 16  # all episodes of a prompt ask for the same image
# The types of content parts that hold no text, in transformers', OpenAI's, Anthropic's and MCP's formats.
_MEDIA_TYPES = (
    "image",
    "image_url",
    "input_image",
    "audio",
    "audio_url",
    "input_audio",
    "video",
    "video_url",
)


@dataclass(frozen=True)
class ImageHandle:
    """An image in the trainer's store, sent as an argument. The worker swaps in a PIL image."""

    key: int
    size: tuple[int, int]


@dataclass(frozen=True)
class MediaPart:
    """A content part with an image, audio or video that user code returned. It has only built-in types."""

    kind: str
    fields: dict[str, Any] = field(repr=False)


class ImageFetcher:
    """Gives user code PIL images that get their files from the trainer when their pixels are first read.

    `ask` sends the trainer a key. The thread that reads the pipe passes the answer to `receive`.
    """

    def __init__(self, ask: Callable[[int], None]) -> None:
        self._ask = ask
        self._answers: dict[int, Future[bytes | None]] = {}
        self._fetch = lru_cache(CACHED_FILES)(self._wait_for_file)

    def open_all(self, value: Any) -> Any:
        """Return a nested value with a PIL image in place of each `ImageHandle`."""
        if isinstance(value, ImageHandle):
            from padless.worker.lazy_image import LazyImage

            return LazyImage(value.size, lambda: self._fetch(value.key))
        if isinstance(value, dict):
            return {name: self.open_all(item) for name, item in value.items()}
        return list(map(self.open_all, value)) if isinstance(value, list) else value

    def receive(self, key: int, file: bytes | None) -> None:
        if answer := self._answers.pop(key, None):
            answer.set_result(file)

    def _wait_for_file(self, key: int) -> bytes:
        answer = self._answers.setdefault(key, Future())
        self._ask(key)
        if (file := answer.result()) is None:
            raise OSError(
                "The trainer no longer has this image's file. To keep an image beyond its episode, copy() it."
            )
        return file


def pack_media(result: Any) -> Any:
    """Return a result with a `MediaPart` for each image in it, or the result itself if it has none.

    An image may be the result, an item of a list, or in the `content` of a message or of an MCP result.
    """
    parts: list[MediaPart] = []

    def pack(value: Any, depth: int) -> Any:
        if isinstance(value, str) or depth > 3:  # a list of messages has its parts at depth 3
            return value
        if part := _to_media_part(value):
            parts.append(part)
            return part
        if isinstance(value, list | tuple):
            return [pack(item, depth + 1) for item in value]
        if isinstance(value, dict):
            if any(_is_pil_image(item) for name, item in value.items() if name != "content"):
                raise TypeError('An image cannot be a value in a dict. Return a list, as in [image, "text"].')
            if "role" in value and "content" in value:
                return value | {"content": pack(value["content"], depth + 1)}
            return pack(value["content"], depth + 1) if isinstance(value.get("content"), list) else value
        if type(value).__module__.startswith(("mcp", "fastmcp")):  # a tool's result, or one of its blocks
            if isinstance(blocks := getattr(value, "content", None), list):
                return pack(blocks, depth + 1)
            if hasattr(value, "model_dump"):
                return pack(value.model_dump(by_alias=True), depth)
        return value

    packed = pack(result, 0)
    if len(parts) > MAX_RESULT_IMAGES or sum(_count_bytes(part.fields) for part in parts) > MAX_RESULT_BYTES:
        raise ValueError(
            f"A result may have at most {MAX_RESULT_IMAGES} images, and {MAX_RESULT_BYTES >> 20} MiB of "
            "them. Return fewer or smaller images."
        )
    return packed if parts else result


def _to_media_part(value: Any) -> MediaPart | None:
    if _is_pil_image(value) or _is_image_file(value):
        value = {"type": "image", "image": value}
    elif hasattr(type(value), "to_image_content"):  # FastMCP's `Image`
        value = value.to_image_content().model_dump(by_alias=True)
    if not (isinstance(value, dict) and (kind := value.get("type")) in _MEDIA_TYPES):
        return None
    fields = value.keys() - {"type", "detail", "cache_control"}
    is_mcp = "data" in fields and fields & {"mimeType", "mime_type"}
    has_only_source = fields in ({kind}, {"image_url"}, {"source"}, {"base64"})
    if not (is_mcp or has_only_source or (kind == "image" and kind in fields)):
        return None  # a record such as a search result, which only happens to have such a `type`
    return MediaPart(str(kind), _to_plain(value) if "image" in kind else {})


def _to_plain(value: Any) -> Any:
    """Convert an image part to built-in types, with a PNG file in place of a PIL image."""
    if _is_pil_image(value):
        from padless.images.decode import encode_image

        return encode_image(value)
    if isinstance(value, dict):
        return {str(name): _to_plain(item) for name, item in value.items()}
    if isinstance(value, io.BytesIO):
        return value.getvalue()
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, str | os.PathLike):
        return "".join(os.fspath(value))
    return value if value is None or type(value) in (bool, int, float) else [type(value).__name__]


def _count_bytes(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_count_bytes, value.values()))
    return len(value) if isinstance(value, str | bytes) else 0


def _is_image_file(value: Any) -> bool:
    return isinstance(value, bytes) and value.startswith((b"\x89PNG\r\n", b"\xff\xd8\xff"))  # or JPEG


def _is_pil_image(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))
