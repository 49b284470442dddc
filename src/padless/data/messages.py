"""The ways that people write a conversation, brought to lists of `role` and `content`."""

import json
import math
import re
from typing import Any

from padless.batch import Messages
from padless.data.rows import MAX_MESSAGES
from padless.errors import UserError

ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
    "system": "system",
    "developer": "developer",
}
# Transcripts, as in HH-RLHF, mark their turns in the text.
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
ASSISTANT_MARK = "\n\nAssistant:"


def as_text(value: Any, column: str) -> str:
    """A scalar as it was written. Null, and the NaN that pandas writes for it, are empty."""
    if isinstance(value, str):
        return value
    if isinstance(value, list | dict | bytes):
        raise UserError(f"{column} must be text, not a {type(value).__name__}.")
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return json.dumps(value) if isinstance(value, bool) else str(value)


def from_json(value: Any, column: str) -> Any:
    """Tables, and some data sets, hold lists as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError):
        raise UserError(f"{column} must be a list, or a list written as JSON.") from None


def as_messages(value: Any, role: str, column: str) -> Messages:
    """Text is one turn of `role`."""
    if not isinstance(value, list | dict):
        return [{"role": role, "content": as_text(value, column)}]
    turns = value if isinstance(value, list) else [value]
    if len(turns) > MAX_MESSAGES:
        raise UserError(f"{column} is over the limit of {MAX_MESSAGES:,} messages.")
    return [_message(turn, column) for turn in turns]


def _message(turn: Any, column: str) -> dict[str, Any]:
    if not isinstance(turn, dict) or not turn.keys() & {"role", "from"}:
        raise UserError(f'{column} must be text or messages, such as [{{"role": "user", "content": "Hi"}}].')
    message = {key: value for key, value in turn.items() if value is not None}
    speaker = str(message.pop("role", None) or message.pop("from", None)).strip().lower()
    if speaker not in ROLES:
        raise UserError(f"{column} has the role {speaker[:40]!r}. Use system, user, assistant or tool.")
    if not turn.keys() & {"content", "value", "tool_calls"}:
        raise UserError(f"A message in {column} has no content.")
    content = message.pop("content") if "content" in message else message.pop("value", "")
    if speaker == "function_call":  # ShareGPT gives a call as the turn's text
        message["tool_calls"], content = content, ""
    if calls := from_json(message.pop("tool_calls", None), "tool_calls"):
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return {"role": ROLES[speaker], "content": _content(content, ROLES[speaker], column), **message}


def _call(call: Any) -> dict[str, Any]:
    if isinstance(call, dict) and "function" not in call:
        call = {"type": "function", "function": call}
    if not (isinstance(call, dict) and isinstance(call["function"], dict) and call["function"].get("name")):
        raise UserError("A tool call needs its function's name.")
    return call | {"function": {"arguments": {}} | call["function"]}


def _content(content: Any, role: str, column: str) -> str:
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        if all(part["type"] == "text" for part in content):
            return "".join(as_text(part.get("text"), column) for part in content)
        if role != "tool":
            raise UserError(f"{column} holds an image or another part that is not text.")
    if role == "tool" and isinstance(content, list | dict):
        return json.dumps(content, ensure_ascii=False, default=str)
    return as_text(content, f"The content of a message in {column}")


def is_transcript(text: str) -> bool:
    return text.lstrip().startswith("Human:") and ASSISTANT_MARK in text


def transcript_messages(text: str) -> Messages:
    """Consecutive turns of one speaker are joined, since many templates insist on alternation."""
    parts = _SPEAKER.split(text)[1:]
    messages: Messages = []
    for speaker, content in zip(parts[::2], parts[1::2]):
        role = ROLES[speaker.lower()]
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] += "\n\n" + content
        else:
            messages.append({"role": role, "content": content})
    return messages


def with_arguments_as(kind: type, messages: Messages) -> Messages:
    """The messages with every tool call's arguments as JSON text (`str`) or as an object (`dict`)."""

    def convert(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if isinstance(arguments, str) != (kind is str):
            try:
                arguments = (
                    json.dumps(arguments, ensure_ascii=False) if kind is str else json.loads(arguments)
                )
            except (ValueError, TypeError, RecursionError):
                raise UserError("A tool call's arguments are not valid JSON.") from None
        return call | {"function": call["function"] | {"arguments": arguments}}

    return [
        turn | {"tool_calls": [convert(call) for call in turn["tool_calls"]]}
        if "tool_calls" in turn
        else turn
        for turn in messages
    ]
