"""Turns chat messages into readable text, for W&B's table, the report and a judge's prompt."""

import json
from typing import Any

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # chat templates differ in the name


def message_parts(message: dict[str, Any]) -> list[tuple[str, str]]:
    """Split a message into (kind, text) pairs, at least one. A kind is `reasoning`, `text` or `call`."""
    parts = [("reasoning", as_text(message.get(key))) for key in REASONING_KEYS]
    parts.append(("text", as_text(message.get("content"))))
    for call in message.get("tool_calls") or ():
        function = call.get("function", call)
        parts.append(("call", f"{function.get('name')}({as_text(function.get('arguments'))})"))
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


def as_text(value: Any) -> str:
    """Return a string as it is, None as "", and any other value as JSON."""
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
