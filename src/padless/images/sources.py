"""The forms in which users give an image: content parts, paths, URLs, bytes, base64 and PIL images."""

import base64
import mimetypes
import os
import re
import string
import time
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from PIL import Image

from padless.errors import UserError, first_line
from padless.images.decode import check_file_size, encode_image

FETCH_SECONDS = 30
PART_TYPES = ("image", "image_url", "input_image")
# The fields that may hold the image, in order of preference: `datasets` keeps a file's name beside its bytes.
_SOURCE_FIELDS = ("bytes", "base64", "data", "image", "image_url", "source", "path", "url", "value")
_BASE64_FIELDS = ("bytes", "base64", "data")
# The fields that say nothing of which pixels the model sees.
_OTHER_FIELDS = (
    *("type", "index", "detail", "mimeType", "mime_type", "media_type", "format"),
    *("annotations", "cache_control", "meta", "_meta"),
)
_BASE64_STARTS = ("iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR")  # of PNG, JPEG, GIF and WebP files
_SCHEME = re.compile(r"([a-z][a-z0-9+]+)://", re.IGNORECASE)


class ImageURL(str):
    """An http or https address that has not been fetched."""

    @property
    def shown(self) -> str:
        """The address for messages, without the password or the signed query that it may have."""
        return re.sub(r"(?<=//)[^/]*@|\?.*", "", self)[:300]


ImageSource = bytes | Path | ImageURL


def is_image_part(part: Any) -> bool:
    """Return whether an item of a message's `content` is an image part, in any API's spelling."""
    return isinstance(part, dict) and part.get("type") in PART_TYPES


def is_image(value: Any) -> bool:
    """Return whether a value is an image part or a PIL image."""
    return is_image_part(value) or isinstance(value, Image.Image)


def list_unknown_fields(part: dict[str, Any]) -> list[str]:
    """Return the fields of an image part that have a value, and that padless would ignore."""
    return [key for key, value in part.items() if key not in _SOURCE_FIELDS + _OTHER_FIELDS and is_set(value)]


def is_empty_part(part: Any) -> bool:
    """Return whether an image part only marks a place, as TRL's `{"type": "image"}` does."""
    return is_image_part(part) and not (
        any(is_set(part.get(key)) for key in _SOURCE_FIELDS) or list_unknown_fields(part)
    )


def find_source(value: Any, folder: Path | None) -> ImageSource:
    """Return the file's content, path or URL that a value stands for, without reading or fetching anything.

    A relative path starts from `folder`. If that is None, the value may not name a local file at all.
    """
    if isinstance(value, dict):
        if unknown := list_unknown_fields(value):
            raise UserError(
                f"An image has the field {str(unknown[0])[:40]!r}, which padless does not read. Give the "
                "image as `path`, `url` or `base64`, and settings such as max_pixels in data.image_kwargs."
            )
        field = next((key for key in _SOURCE_FIELDS if is_set(value.get(key))), None)
        if not field:
            raise UserError("An image part holds no image. Give it a `path`, a `url` or `base64`.")
        # base64 has no dots. `padless.train` replaces bytes by the path of a file.
        if field in _BASE64_FIELDS and isinstance(value[field], str) and "." not in value[field]:
            return _decode_base64(value[field])
        return find_source(value[field], folder)
    if isinstance(value, Image.Image):
        return encode_image(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if not isinstance(value, str | os.PathLike):
        kind = type(value).__name__
        raise UserError(f"An image must be a path, a URL, a file's bytes or a PIL image, not of type {kind}.")
    text = str(value).strip()
    if text.startswith(("data:", *_BASE64_STARTS)):
        return _decode_base64(text)
    scheme = match[1].lower() if (match := _SCHEME.match(text)) else None
    if scheme in ("http", "https"):
        return ImageURL(text)
    if folder is None:
        raise UserError("An image cannot be a local file here. Give it as a data URL, in base64.")
    if scheme not in (None, "file"):
        raise UserError(f"padless does not fetch {scheme}:// URLs. Download the image, and give its path.")
    return _find_file(unquote(text[len("file://") :]) if scheme else text, folder)


def fetch_image(url: ImageURL, is_allowed: bool) -> bytes:
    """Download an image, within limits on time and size. `is_allowed` is `data.fetch_images`."""
    if not is_allowed:
        raise UserError(
            f"The image {url.shown} is a URL. To download such images, set data.fetch_images=true."
        )
    from http.client import HTTPException
    from urllib.request import Request, urlopen

    deadline, data = time.monotonic() + FETCH_SECONDS, bytearray()
    try:
        if urlsplit(url).password:
            raise ValueError("a password in a URL is not supported")
        request = Request(quote(url, string.punctuation), headers={"User-Agent": "padless"})  # as browsers do
        with urlopen(request, timeout=FETCH_SECONDS) as reply:
            check_file_size(getattr(reply, "length", None) or 0)
            while block := reply.read1(2**20):
                data += block
                check_file_size(len(data))
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it took over {FETCH_SECONDS} seconds")
    except (OSError, ValueError, HTTPException) as error:
        raise UserError(f"Cannot fetch the image {url.shown}: {first_line(error).rstrip('.')}.") from error
    return bytes(data)


def is_set(value: Any) -> bool:
    """Return whether a field or a cell has a value. A table fills in null, "" or an object of those."""
    if isinstance(value, dict):
        return any(map(is_set, value.values()))
    return bool(value) and not value.isspace() if isinstance(value, str | bytes) else value is not None


def _find_file(name: str, folder: Path) -> Path:
    """Return a file's absolute path. Backslashes separate folders, unless a file has them in its name."""
    medium = (mimetypes.guess_type(name)[0] or "").partition("/")[0]
    if medium in ("audio", "video"):
        raise UserError(f"{name[:300]} is {medium}, and padless trains only on text and images.")
    # pathlib's own methods raise for a name such as ~a.png, or for one that is too long.
    path = (folder / os.path.expanduser(name)).absolute()  # noqa: PTH111
    if "\\" in name and not os.path.exists(path):  # noqa: PTH110
        return _find_file(name.replace("\\", "/"), folder)
    return path


def _decode_base64(text: str) -> bytes:
    """Decode base64, bare or in a data URL."""
    if text.startswith("data:"):
        header, _, text = text.partition(",")
        if medium := re.match("data:(audio|video)/", header):
            raise UserError(f"An image's data URL holds {medium[1]}, which padless does not train on.")
    check_file_size(len(text) * 3 // 4)
    try:
        return base64.b64decode("".join(text.split()).rstrip("=") + "==", altchars="-_")
    except ValueError:
        raise UserError("An image's data is not valid base64.") from None
