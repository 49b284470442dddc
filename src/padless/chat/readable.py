"""Turns chat messages into readable text, for W&B's table, the report and a judge's prompt."""

import json
from typing import Any

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # chat templates differ in the name


def image_label(width: object, height: object) -> str:
    return f"[image {width}x{height}]"


class ImageLabel(str):
    """The text that stands for an image, with the image's content part from the log."""

    part: dict[str, Any]

    def __new__(cls, part: dict[str, Any]) -> "ImageLabel":
        label = super().__new__(cls, image_label(part.get("width"), part.get("height")))
        label.part = part
        return label


def message_parts(message: dict[str, Any]) -> list[tuple[str, str]]:
    """Split a message into (kind, text) pairs, at least one. A kind is `reasoning`, `text` or `call`.

    In a logged message it may also be `image`, whose text is an `ImageLabel`.
    """
    parts = [("reasoning", as_text(message.get(key))) for key in REASONING_KEYS]
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        for part in content:
            is_image = part["type"] == "image"
            parts.append(
                ("image", ImageLabel(part)) if is_image else ("text", as_text(part.get("text", part)))
            )
    else:
        parts.append(("text", as_text(content)))
    for call in message.get("tool_calls") or ():
        function = call.get("function", call)
        parts.append(("call", f"{function.get('name')}({as_text(function.get('arguments'))})"))
    return [(kind, text) for kind, text in parts if text] or [("text", "")]


def dialogue_text(dialogue: str | list[dict[str, Any]]) -> str:
    """Return a prompt or a list of messages as text, with each part of a message on a line of its own."""
    if isinstance(dialogue, str):
        return dialogue
    return "\n".join(
        f"{message.get('role')}{'' if kind in ('text', 'image') else f' ({kind})'}: {text}"
        for message in dialogue
        for kind, text in message_parts(message)
    )


def as_text(value: Any) -> str:
    """Return a string as it is, None as "", and any other value as JSON."""
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
