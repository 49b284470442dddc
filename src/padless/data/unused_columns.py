"""Signs that a row is about an image, a sound or a video, which the model would never be shown.

A file's name is no such sign by itself, since text data has thumbnails, avatars and shell commands. Nor is
every `<image>`, since prompts quote `docker run <image>`, `List<Image>` and HTML.
"""

import re
from typing import Any

from padless.batch import Messages
from padless.chat.fields import format_ignore_override, is_null, normalise_name, parse_flag
from padless.chat.messages import MEDIA_NAMES
from padless.data.columns import LABEL_NAMES, USUAL_NAMES, ColumnMapper
from padless.data.rows import MAX_COLUMNS, Row
from padless.errors import UserError

_MEDIA_WORD = re.compile(
    r"(?<![a-z])(?:image|img|pic|picture|photo|photograph|figure|diagram|screenshot|scan|audio|wav|video|clip)"
    r"s?(?![a-z])",
    re.IGNORECASE,
)
_FILE_COLUMN = "file_name"  # in the `imagefolder` and `audiofolder` layouts of `datasets`
_LONGEST_PATH = 2048
# A path or a URL, which a table may hold in a printed list.
_MEDIA_PATH = re.compile(
    r"\w\.(?:png|jpe?g|gif|webp|bmp|tiff?|heic|avif|wav|mp3|flac|ogg|m4a|mp4|avi|mov|mkv|webm)"
    r"(?:\?\S*)?['\"\]}\s]*$",
    re.IGNORECASE,
)
_TEXT_SIGNATURES = (
    "data:image/",
    "data:audio/",
    "data:video/",
    "iVBORw0KGgo",
    "/9j/4",
)  # URIs; base64 PNG and JPEG
_BYTE_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF", b"fLaC", b"OggS", b"ID3")
# Other trainers put these where the picture goes.
_MEDIA_TAG = re.compile(
    r"<(?:image|audio|video)(?:[ _]?\d+)?>|<\|(?:image|image_\d+|image_pad|video_pad|vision_start)\|>"
    r"|<start_of_image>"
)
# A tag that is part of no sentence: it starts a line, or follows the line's last sentence.
_PLACEHOLDER = re.compile(
    rf"^({_MEDIA_TAG.pattern})(?! [a-z])|[?.!] ?({_MEDIA_TAG.pattern}) *$", re.MULTILINE
)


def _holds_media(value: Any) -> bool:
    """Whether a cell holds such a file, or its path."""
    return any(_is_media_file(each) or _is_media_path(each) for each in _get_cell_contents(value))


def _needs_media(column: str, value: Any, dialogue: list[Messages], is_plain_text: bool) -> bool:
    """Whether the row makes no sense without the media in this cell. `column` is the plain name."""
    if column in MEDIA_NAMES and not is_plain_text:
        return value != "[]"
    contents = _get_cell_contents(value)
    if any(map(_is_media_file, contents)):
        return True
    if not (path := next(filter(_is_media_path, contents), None)):
        return False
    texts = [turn["content"] for turns in dialogue for turn in turns]
    if column in MEDIA_NAMES or any(map(_MEDIA_TAG.search, texts)):
        return True
    if is_plain_text or any(path in text for text in texts):  # as in "Convert cat.png to JPEG"
        return False
    if column == _FILE_COLUMN or _MEDIA_WORD.search(column):
        return True
    questions = (turn["content"] for turns in dialogue for turn in turns if turn["role"] == "user")
    return " " not in path and any(map(_MEDIA_WORD.search, questions))  # as in "Describe this photo"


def _find_media_placeholder(turns: Messages) -> str | None:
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


def _get_cell_contents(value: Any) -> list[Any]:
    """Of a cell, or of its list's first item. `datasets` stores a file as an object."""
    first = value[0] if isinstance(value, list) and value else value
    return [first.get(key) for key in ("bytes", "path", "url")] if isinstance(first, dict) else [first]


def _is_media_file(value: Any) -> bool:
    if isinstance(value, bytes):
        return value.startswith(_BYTE_SIGNATURES)
    return isinstance(value, str) and value.startswith(_TEXT_SIGNATURES)


def _is_media_path(value: Any) -> bool:
    is_short = isinstance(value, str) and len(value) <= _LONGEST_PATH and "\n" not in value
    return is_short and bool(_MEDIA_PATH.search(value))


# MERGED: Columns that play no part, but whose name says that the row means something else without them.

# By a name's last word, so that `sql_context` is one.
_CONTEXT_SUFFIXES = frozenset(
    {"context", "contexts", "passage", "passages", "paragraph", "document", "documents", "article", "story"}
    | {"choices", "options", "history"}
)
_REPLY_NAMES = (*USUAL_NAMES["completion"], *USUAL_NAMES["answer"], *USUAL_NAMES["chosen"])


class UnusedColumnChecker:
    def __init__(self, columns: ColumnMapper) -> None:
        self.columns = columns
        self._by_keys: dict[tuple[str, ...], list[tuple[str, str]]] = {}

    def check_reply(self, row: Row, parts: dict[str, str], turns: Messages) -> None:
        for key, doubt in self._doubts(row, parts) if turns and turns[-1]["role"] == "user" else ():
            if doubt == "reply" and not is_null(row[key]) and row[key] not in ("", []):
                raise UserError(
                    f"The messages end in a question, and {key} is not learnt. Make it their reply with "
                    f"data.columns.prompt={parts['messages']}, or leave it out with "
                    f"{format_ignore_override(self.columns.ignored, key)}."
                )

    def check(self, row: Row, parts: dict[str, str], prompt: Messages, replies: list[Messages]) -> None:
        for key, doubt in self._doubts(row, parts):
            value, ignore = row[key], format_ignore_override(self.columns.ignored, key)
            if doubt == "label" and replies and parse_flag(value) is False:
                drop = f"leave such rows out with data.columns.label={key}"
                remedy = f"Either {drop}, or keep them all with {ignore}."
                if str(value).strip().lower() != "false":  # 0 and `no` are as often a class
                    remedy = (
                        f"If it is a class, keep every row with {ignore}. If it marks bad replies, {drop}."
                    )
                raise UserError(f"{key} is {value}, yet the reply would be taken as a good one. {remedy}")
            if doubt == "material" and not _appears_in_dialogue(value, [prompt, *replies]):
                below = f"below the prompt with data.columns.input={key}, or "
                free = "prompt" in parts and "input" not in parts and isinstance(value, str)
                raise UserError(
                    f"The model would not see the column {key}. Put it {below * free}where you like with "
                    f"data.prompt_template, as in \"'{{{key}}} {{prompt}}'\", or leave it out with {ignore}."
                )

    def check_media(self, row: Row, parts: dict[str, str], dialogue: list[Messages]) -> None:
        columns, is_waived = self.columns, not self.columns.ignored.isdisjoint(MEDIA_NAMES)
        for key, value in row.items():
            if (
                key in parts.values()
                or not value
                or is_null(value)
                or (name := normalise_name(key)) in columns.fields
            ):
                continue
            if name in columns.ignored:
                is_waived |= _holds_media(value)
            elif _needs_media(name, value, dialogue, is_plain_text="text" in parts):
                raise UserError(
                    f"The column {key} holds images or other media, and padless trains on text alone. "
                    f"To go on without showing it to the model, set {format_ignore_override(columns.ignored, key)}."
                )
        if not is_waived and (tag := next(filter(None, map(_find_media_placeholder, dialogue)), None)):
            raise UserError(
                f"The prompt has the placeholder {tag}, and padless trains on text alone. "
                "If the tag is meant as text, set data.strict_columns=false."
            )

    def _doubts(self, row: Row, parts: dict[str, str]) -> list[tuple[str, str]]:
        keys = tuple(row)
        if keys not in self._by_keys:
            if len(self._by_keys) > MAX_COLUMNS:
                self._by_keys.clear()
            self._by_keys[keys] = [(key, doubt) for key in keys if (doubt := self._doubt(key, parts))]
        return self._by_keys[keys]

    def _doubt(self, key: str, parts: dict[str, str]) -> str | None:
        columns, name = self.columns, normalise_name(key)
        if key in parts.values() or name in columns.fields | columns.ignored or "text" in parts:
            return None
        if name in LABEL_NAMES:
            takes_reply = columns.kind == "replies" or (columns.kind == "prompts" and "answer" not in parts)
            return "label" if takes_reply and not parts.keys() & {"chosen", "label"} else None
        if name in _REPLY_NAMES and columns.kind == "replies" and "messages" in parts:
            return None if "chosen" in parts else "reply"
        # Where the user has said what the prompt is, its other usual names are no longer in doubt.
        guessed = "prompt" in parts and "prompt" not in columns.asked and not columns.fields
        if name.rpartition("_")[2] in _CONTEXT_SUFFIXES or (guessed and name in USUAL_NAMES["prompt"]):
            return "material"
        return None


def _appears_in_dialogue(value: Any, dialogue: list[Messages]) -> bool:
    """Whether the turns have the value's text already. Numbers and flags are no reading matter."""
    if isinstance(value, dict):
        return _appears_in_dialogue(
            [item for key, item in value.items() if key not in ("role", "from")], dialogue
        )
    if isinstance(value, list):
        return all(_appears_in_dialogue(item, dialogue) for item in value)
    if not isinstance(value, str) or value.strip() in ("", "[]"):
        return True
    return any(value.strip() in turn["content"] for turns in dialogue for turn in turns)
