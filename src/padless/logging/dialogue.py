"""Turns a logged dialogue into readable text, for W&B's table and for the report."""

import json
from typing import Any

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # chat templates differ in the name


def message_parts(message: dict[str, Any]) -> list[tuple[str, str]]:
    """Split a message into (kind, text) pairs, at least one. A kind is `reasoning`, `text` or `call`."""
    parts = [("reasoning", _text(message.get(key))) for key in REASONING_KEYS]
    parts.append(("text", _text(message.get("content"))))
    for call in message.get("tool_calls") or ():
        function = call.get("function", call)
        parts.append(("call", f"{function.get('name')}({_text(function.get('arguments'))})"))
    return [(kind, text) for kind, text in parts if text] or [("text", "")]


def dialogue_text(dialogue: str | list[dict[str, Any]]) -> str:
    """Return a prompt or a list of messages as text, with each part of a message on a line of its own."""
    if isinstance(dialogue, str):
        return dialogue
    return "\n".join(
        f"{message.get('role')}{'' if kind == 'text' else f' ({kind})'}: {text}"
        for message in dialogue
        for kind, text in message_parts(message)
    )


def _text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
