"""Signs that a row is about an image, a sound or a video, which the model would never be shown."""

import re
from typing import Any

from padless.batch import Messages

MEDIA = ("image", "images", "audio", "audios", "video", "videos")  # as names of columns and of fields
_LONGEST_PATH = 2048
# A path or a URL, which a table may hold in a printed list.
_FILE = re.compile(
    r"\w\.(?:png|jpe?g|gif|webp|bmp|tiff?|heic|avif|wav|mp3|flac|ogg|m4a|mp4|avi|mov|mkv|webm)"
    r"(?:\?\S*)?['\"\]}\s]*$",
    re.IGNORECASE,
)
_AS_TEXT = ("data:image/", "data:audio/", "data:video/", "iVBORw0KGgo", "/9j/4")  # URIs; base64 PNG and JPEG
_AS_BYTES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF", b"fLaC", b"OggS", b"ID3")
# Other trainers put these where the picture goes. At the start or the end of a line, a tag is not being
# talked about, as in "What does the <image> element do?".
_TAG = r"<image(?:[ _]?\d+)?>|<\|(?:image|image_\d+|image_pad|video_pad|vision_start)\|>|<start_of_image>"
_PLACEHOLDER = re.compile(
    rf"^[ \t]*({_TAG})|({_TAG})[ \t?.:]*$|\A\s*(<video>|<audio>)", re.MULTILINE | re.IGNORECASE
)


def is_media(value: Any) -> bool:
    """Whether a cell holds such a file, or its path."""
    if isinstance(value, str):
        is_path = len(value) <= _LONGEST_PATH and "\n" not in value and _FILE.search(value)
        return bool(is_path) or value.startswith(_AS_TEXT)
    if isinstance(value, dict):  # as `datasets` stores one
        return any(is_media(value.get(key)) for key in ("bytes", "path", "url"))
    if isinstance(value, list):
        return bool(value) and is_media(value[0])
    return isinstance(value, bytes) and value.startswith(_AS_BYTES)


def placeholder_in(turns: Messages) -> str | None:
    """A tag such as `<image>` in a user's message, unless it is closed as in XML."""
    for turn in turns:
        if (
            turn["role"] == "user"
            and "<" in (text := turn["content"])
            and (match := _PLACEHOLDER.search(text))
        ):
            tag = next(filter(None, match.groups()))
            if f"</{tag[1:]}" not in text:
                return tag
    return None
