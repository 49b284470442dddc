"""Signs that a row is about an image, a sound or a video, which the model would never be shown.

A file's name is no such sign by itself, since text data has thumbnails, avatars and shell commands. Nor is
every `<image>`, since prompts quote `docker run <image>`, `List<Image>` and HTML.
"""

import re
from typing import Any

from padless.batch import Messages

MEDIA = ("image", "images", "audio", "audios", "video", "videos")  # as names of columns and of fields
_WORD = re.compile(
    r"(?<![a-z])(?:image|img|pic|picture|photo|photograph|figure|diagram|screenshot|scan|audio|wav|video|clip)"
    r"s?(?![a-z])",
    re.IGNORECASE,
)
_FILE_COLUMN = "file_name"  # in the `imagefolder` and `audiofolder` layouts of `datasets`
_LONGEST_PATH = 2048
# A path or a URL, which a table may hold in a printed list.
_FILE = re.compile(
    r"\w\.(?:png|jpe?g|gif|webp|bmp|tiff?|heic|avif|wav|mp3|flac|ogg|m4a|mp4|avi|mov|mkv|webm)"
    r"(?:\?\S*)?['\"\]}\s]*$",
    re.IGNORECASE,
)
_AS_TEXT = ("data:image/", "data:audio/", "data:video/", "iVBORw0KGgo", "/9j/4")  # URIs; base64 PNG and JPEG
_AS_BYTES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF", b"fLaC", b"OggS", b"ID3")
# Other trainers put these where the picture goes.
_TAG = re.compile(
    r"<(?:image|audio|video)(?:[ _]?\d+)?>|<\|(?:image|image_\d+|image_pad|video_pad|vision_start)\|>"
    r"|<start_of_image>"
)
# A tag that is part of no sentence: it starts a line, or follows the line's last sentence.
_PLACEHOLDER = re.compile(rf"^({_TAG.pattern})(?! [a-z])|[?.!] ?({_TAG.pattern}) *$", re.MULTILINE)


def is_media(value: Any) -> bool:
    """Whether a cell holds such a file, or its path."""
    return any(_is_file(each) or _is_path(each) for each in _contents(value))


def is_needed(column: str, value: Any, dialogue: list[Messages], is_plain_text: bool) -> bool:
    """Whether the row makes no sense without the media in this cell. `column` is the plain name."""
    if column in MEDIA and not is_plain_text:
        return value != "[]"
    contents = _contents(value)
    if any(map(_is_file, contents)):
        return True
    if not (path := next(filter(_is_path, contents), None)):
        return False
    texts = [turn["content"] for turns in dialogue for turn in turns]
    if column in MEDIA or any(map(_TAG.search, texts)):
        return True
    if is_plain_text or any(path in text for text in texts):  # as in "Convert cat.png to JPEG"
        return False
    if column == _FILE_COLUMN or _WORD.search(column):
        return True
    questions = (turn["content"] for turns in dialogue for turn in turns if turn["role"] == "user")
    return " " not in path and any(map(_WORD.search, questions))  # as in "Describe this photo"


def placeholder_in(turns: Messages) -> str | None:
    """A tag such as `<image>` that stands for a picture in a user's message, and is not markup or code."""
    for turn in turns:
        if (
            turn["role"] == "user"
            and "<" in (text := turn["content"])
            and (match := _PLACEHOLDER.search(text))
        ):
            tag = match[1] or match[2]
            if f"</{tag[1:]}" not in text and text.count("```", 0, match.start()) % 2 == 0:
                return tag
    return None


def _contents(value: Any) -> list[Any]:
    """Of a cell, or of its list's first item. `datasets` stores a file as an object."""
    first = value[0] if isinstance(value, list) and value else value
    return [first.get(key) for key in ("bytes", "path", "url")] if isinstance(first, dict) else [first]


def _is_file(value: Any) -> bool:
    if isinstance(value, bytes):
        return value.startswith(_AS_BYTES)
    return isinstance(value, str) and value.startswith(_AS_TEXT)


def _is_path(value: Any) -> bool:
    is_short = isinstance(value, str) and len(value) <= _LONGEST_PATH and "\n" not in value
    return is_short and bool(_FILE.search(value))
