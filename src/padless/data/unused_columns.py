"""Raise if a dataset column that training would ignore looks necessary (`data.strict_columns`).

Such a column holds a passage that the prompt refers to, a label that marks the reply as bad, a reply that the
messages lack, or an image or other media.
"""

import re
from typing import Any, Literal

from padless.batch import Messages
from padless.chat.fields import format_ignore_override, is_null, normalise_name, parse_flag
from padless.chat.messages import MEDIA_NAMES
from padless.data.columns import LABEL_NAMES, USUAL_NAMES, ColumnMap, ColumnMapper
from padless.data.rows import MAX_COLUMNS, Row
from padless.errors import UserError
from padless.images.identity import IMAGE_TAG

# A column holds context if the last word of its name is one of these, as in `sql_context`.
_CONTEXT_SUFFIXES = frozenset(
    {"context", "contexts", "passage", "passages", "paragraph", "document", "documents", "article", "story"}
    | {"choices", "options", "history"}
)
_REPLY_NAMES = (*USUAL_NAMES["completion"], *USUAL_NAMES["answer"], *USUAL_NAMES["chosen"])
_Suspicion = Literal["label", "reply", "context"]  # what an unused column's name suggests that it holds

_MEDIA_WORD = re.compile(
    r"(?<![a-z])(?:image|img|pic|picture|photo|photograph|figure|diagram|screenshot|scan|audio|wav|video|clip)"
    r"s?(?![a-z])",
    re.IGNORECASE,
)
_ONLY_IMAGES = "padless trains only on text and images"
_FILE_COLUMN = "file_name"  # in the `imagefolder` and `audiofolder` layouts of `datasets`
IMAGE_SUFFIX = re.compile(r"\.(?:png|jpe?g|gif|webp|bmp|tiff?|avif)\b", re.IGNORECASE)
_MAX_PATH_LENGTH = 2048
# A media file's extension at the end of a path or URL. A `']` may follow if the cell is a printed list.
_MEDIA_PATH = re.compile(
    r"\w\.(?:png|jpe?g|gif|webp|bmp|tiff?|heic|avif|wav|mp3|flac|ogg|m4a|mp4|avi|mov|mkv|webm)"
    r"(?:\?\S*)?['\"\]}\s]*$",
    re.IGNORECASE,
)
# The first characters of a media data URI, and of a PNG or a JPEG in base64.
_TEXT_SIGNATURES = ("data:image/", "data:audio/", "data:video/", "iVBORw0KGgo", "/9j/4")
_BYTE_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF", b"fLaC", b"OggS", b"ID3")
# Placeholder tags with which multimodal datasets mark where an image, a sound or a video goes.
_MEDIA_TAG = re.compile(
    r"<(?:image|audio|video)(?:[ _]?\d+)?>|<\|(?:image|image_\d+|image_pad|video_pad|vision_start)\|>"
    r"|<start_of_image>"
)
# A tag such as `<image>` outside any sentence: it starts a line, or follows the line's last sentence.
_PLACEHOLDER = re.compile(
    rf"^({_MEDIA_TAG.pattern})(?! [a-z])|[?.!] ?({_MEDIA_TAG.pattern}) *$", re.MULTILINE
)
_INLINE_PATH = re.compile(rf"<img>[^<>\n]{{1,300}}{IMAGE_SUFFIX.pattern}</img>")  # the first Qwen-VL's form


class UnusedColumnChecker:
    """Raises if training would ignore a dataset column that seems to hold context, a label, a reply or media.

    It judges by the column's name and contents. The error says how to use the column, or how to ignore it
    explicitly.
    """

    def __init__(self, mapper: ColumnMapper) -> None:
        self._mapper, self.data = mapper, mapper.data
        self._cache: dict[tuple[str, ...], list[tuple[str, _Suspicion]]] = {}  # by the row's keys

    def check_missing_reply(self, row: Row, columns: ColumnMap, messages: Messages) -> None:
        """Raise if the messages end with the user, and an unused column seems to hold the reply."""
        if not messages or messages[-1]["role"] != "user":
            return
        for key, suspicion in self._list_suspects(row, columns):
            if suspicion == "reply" and not is_null(row[key]) and row[key] not in ("", []):
                raise UserError(
                    f"The messages end with a user turn, and {key} would not be trained on. To use that "
                    f"column as the reply, set {self.data.key('columns.prompt')}={columns['messages']}. "
                    "Or leave it out with "
                    f"{self._ignore(key)}."
                )

    def check_labels_and_context(
        self, row: Row, columns: ColumnMap, prompt: Messages, replies: list[Messages]
    ) -> None:
        """Raise if an unused column marks the reply as bad, or holds a passage that the prompt lacks."""
        for key, suspicion in self._list_suspects(row, columns):
            value = row[key]
            if suspicion == "label" and replies and parse_flag(value) is False:
                drop = f"leave such rows out with {self.data.key('columns.label')}={key}"
                ignore = self._ignore(key)
                if str(value).strip().lower() == "false":
                    remedy = f"Either {drop}, or keep them all with {ignore}."
                else:  # 0 and `no` are just as often the name of a class
                    remedy = (
                        f"If it is a class, keep every row with {ignore}. If it marks bad replies, {drop}."
                    )
                raise UserError(
                    f"{key} is {value}, which may mark a bad reply, yet it would be used as a good one. "
                    f"{remedy}"
                )
            if suspicion == "context" and not _appears_in_dialogue(value, [prompt, *replies]):
                can_be_input = "prompt" in columns and "input" not in columns and isinstance(value, str)
                input_key = self.data.key("columns.input")
                below = f"below the prompt with {input_key}={key}, or " if can_be_input else ""
                raise UserError(
                    f"The model would not see the column {key}. Put it {below}where you like with "
                    f"{self.data.key('prompt_template')}, as in \"'{{{key}}} {{prompt}}'\", or leave it out "
                    f"with {self._ignore(key)}."
                )

    def check_media(self, row: Row, columns: ColumnMap, dialogue: list[Messages], has_images: bool) -> None:
        """Raise if the row is about an image, a sound or a video that the model would not be shown."""
        mapper = self._mapper
        ignores_media = not mapper.ignored.isdisjoint(MEDIA_NAMES)
        for key, value in row.items():
            if key in columns.values() or not value or is_null(value):
                continue
            name = normalise_name(key)
            if name in mapper.template_columns:
                continue
            if name in mapper.ignored:
                ignores_media = ignores_media or _holds_media(value)
            elif _needs_media(name, value, dialogue, is_plain_text="text" in columns):
                medium = _name_medium(name, value)
                if not (has_images and medium == "images" and _names_origin(name, value)):
                    raise UserError(
                        f"The column {key} holds {medium}{self._advise_on(medium, key, columns)} To go on "
                        f"without showing it to the model, set {self._ignore(key)}."
                    )
        if ignores_media:
            return
        for messages in dialogue:
            if tag := _find_media_placeholder(messages):
                medium = _name_medium(tag, None)
                if medium == "images" and has_images:
                    continue
                problem = "but the row has no image" if medium == "images" else f"and {_ONLY_IMAGES}"
                raise UserError(
                    f"The prompt has the placeholder {tag}, {problem}. "
                    f"If the tag is meant as text, set {self.data.key('strict_columns')}=false."
                )

    def _advise_on(self, medium: str, key: str, columns: ColumnMap) -> str:
        if medium != "images":
            return f", and {_ONLY_IMAGES}."
        if _is_for_one_side(normalise_name(key)):
            return " for one side of a pair, but chosen and rejected must reply to the same prompt."
        if "text" in columns and self._mapper.kind != "prompts":
            return (
                f", which plain text cannot have. To train on {columns['text']} as the reply to an image, "
                f"set {self.data.key('columns.completion')}={columns['text']} and "
                f"\"{self.data.key('prompt_template')}='{IMAGE_TAG}Describe this.'\"."
            )
        return f" that the model would not see. To show them, set {self.data.key('columns.images')}={key}."

    def _ignore(self, key: str) -> str:
        return format_ignore_override(self.data, key)

    def _list_suspects(self, row: Row, columns: ColumnMap) -> list[tuple[str, _Suspicion]]:
        keys = tuple(row)
        if keys not in self._cache:
            if len(self._cache) > MAX_COLUMNS:
                self._cache.clear()
            self._cache[keys] = [(key, kind) for key in keys if (kind := self._classify(key, columns))]
        return self._cache[keys]

    def _classify(self, key: str, columns: ColumnMap) -> _Suspicion | None:
        mapper, name = self._mapper, normalise_name(key)
        if key in columns.values() or name in mapper.template_columns | mapper.ignored or "text" in columns:
            return None
        if name in LABEL_NAMES:
            uses_reply = mapper.kind == "replies" or (mapper.kind == "prompts" and "answer" not in columns)
            return "label" if uses_reply and not columns.keys() & {"chosen", "label"} else None
        if name in _REPLY_NAMES and mapper.kind == "replies" and "messages" in columns:
            return None if "chosen" in columns else "reply"
        # If the prompt column was guessed, a second likely name such as `question` may hold part of the
        # prompt.
        is_guessed = "prompt" in columns and "prompt" not in mapper.configured and not mapper.template_columns
        is_second_prompt = is_guessed and name in USUAL_NAMES["prompt"]
        return "context" if is_second_prompt or name.rpartition("_")[2] in _CONTEXT_SUFFIXES else None


def _appears_in_dialogue(value: Any, dialogue: list[Messages]) -> bool:
    """Return whether every string in the nested `value` occurs in some message. Other types are ignored."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in ("role", "from")]
    if isinstance(value, list):
        return all(_appears_in_dialogue(item, dialogue) for item in value)
    if not isinstance(value, str) or value.strip() in ("", "[]"):
        return True
    return any(value.strip() in message["content"] for messages in dialogue for message in messages)


def _needs_media(name: str, value: Any, dialogue: list[Messages], is_plain_text: bool) -> bool:
    """Return whether the row makes no sense without the media in the column `name`.

    A file name alone is not enough, since text datasets also have thumbnails, avatars and shell commands.
    """
    if name in MEDIA_NAMES and not is_plain_text:
        return value != "[]"
    contents = _get_cell_contents(value)
    if any(map(_is_media_file, contents)):
        return True
    path = next(filter(_is_media_path, contents), None)
    if not path:
        return False
    texts = [message["content"] for messages in dialogue for message in messages]
    if name in MEDIA_NAMES or any(map(_MEDIA_TAG.search, texts)):
        return True
    if is_plain_text or any(path in text for text in texts):  # as in "Convert cat.png to JPEG"
        return False
    if name == _FILE_COLUMN or _MEDIA_WORD.search(name):
        return True
    questions = (m["content"] for messages in dialogue for m in messages if m["role"] == "user")
    return " " not in path and any(map(_MEDIA_WORD.search, questions))  # as in "Describe this photo"


def _names_origin(name: str, value: Any) -> bool:
    """Return whether a column beside a row's images, such as `image_path`, only says where they came from."""
    is_reference = name in MEDIA_NAMES or name.endswith(("path", "paths", "name", "url", "file", "id"))
    holds_file = any(map(_is_media_file, _get_cell_contents(value)))
    return is_reference and not (holds_file or _is_for_one_side(name))


def _is_for_one_side(name: str) -> bool:
    """Return whether a column is for a pair's rejected side alone, as ms-swift's `rejected_images` is."""
    return "rejected" in name.split("_")


def _name_medium(name: str, value: Any) -> str:
    """Return whether a column or a tag that is known to stand for media has "audio", "video" or "images"."""
    texts = [
        name,
        *(content[:12] if _is_media_file(content) else content for content in _get_cell_contents(value)),
    ]
    clues = " ".join(map(str, texts))
    if IMAGE_SUFFIX.search(clues) or "WEBP" in clues:
        return "images"
    if re.search(r"video|\.(?:mp4|avi|mov|mkv|webm)\b|AVI ", clues, re.IGNORECASE):
        return "video"
    return (
        "audio"
        if re.search(r"audio|\.(?:wav|mp3|flac|ogg|m4a)\b|b'(?:RIFF|fLaC|OggS|ID3)", clues, re.IGNORECASE)
        else "images"
    )


def _find_media_placeholder(messages: Messages) -> str | None:
    """Return a tag such as `<image>` that stands for a picture in a user message, if there is one.

    Tags in markup, in code or within a sentence do not count, as in `docker run <image>`.
    """
    for message in messages:
        text = message["content"]
        if message["role"] != "user" or "<" not in text:
            continue
        if match := _INLINE_PATH.search(text):
            return match[0]
        if match := _PLACEHOLDER.search(text):
            tag = match[1] or match[2]
            if f"</{tag[1:]}" not in text and text.count("```", 0, match.start()) % 2 == 0:
                return tag
    return None


def _holds_media(value: Any) -> bool:
    return any(_is_media_file(content) or _is_media_path(content) for content in _get_cell_contents(value))


def _get_cell_contents(value: Any) -> list[Any]:
    """Return a cell's values that may be a file's bytes, path or URL. Of a list, only the first item counts.

    `datasets` stores an image or a sound as a dict such as `{"bytes": ..., "path": ...}`.
    """
    first = value[0] if isinstance(value, list) and value else value
    return [first.get(key) for key in ("bytes", "path", "url")] if isinstance(first, dict) else [first]


def _is_media_file(value: Any) -> bool:
    if isinstance(value, bytes):
        return value.startswith(_BYTE_SIGNATURES)
    return isinstance(value, str) and value.startswith(_TEXT_SIGNATURES)


def _is_media_path(value: Any) -> bool:
    is_short = isinstance(value, str) and len(value) <= _MAX_PATH_LENGTH and "\n" not in value
    return is_short and bool(_MEDIA_PATH.search(value))
