"""The ways that people write a conversation, brought to lists of `role` and `content`."""

import json
import re
from typing import Any

from padless.batch import Messages
from padless.data.content_parts import as_fields, is_all_text, is_parts, with_results_apart
from padless.data.literals import CONTENT_FIELDS, ROLES, as_flag, from_json, is_null, parsed, plain_numbers
from padless.data.media import MEDIA
from padless.data.rows import MAX_MESSAGES
from padless.errors import UserError

# The fields that take a reply out of the loss, each with the value that does so.
MASKS = {
    **dict.fromkeys(("weight", "loss", "loss_mask", "loss_scale", "loss_weight", "train", "training"), False),
    "masked": True,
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
    if is_null(value):
        return ""
    return json.dumps(value) if isinstance(value, bool) else str(value)


def as_input(value: Any, column: str) -> str:
    if isinstance(value, list | dict):
        raise UserError(
            f"{column} must be text to go below the prompt. Place it with data.prompt_template, or leave it "
            f"out with data.ignore_columns=[{column}]."
        )
    return as_text(value, column)


def as_messages(value: Any, role: str, column: str) -> Messages:
    """Text is one turn of `role`."""
    if not isinstance(value, list | dict):
        return [{"role": role, "content": as_text(value, column)}]
    turns = value if isinstance(value, list) else [value]
    if len(turns) > MAX_MESSAGES:
        raise UserError(f"{column} is over the limit of {MAX_MESSAGES:,} messages.")
    return [_message(each, column) for turn in turns for each in with_results_apart(turn)]


def _message(turn: Any, column: str) -> dict[str, Any]:
    if not isinstance(turn, dict) or not turn.keys() & {"role", "from"}:
        raise UserError(f'{column} must be text or messages, such as [{{"role": "user", "content": "Hi"}}].')
    message = {key: value for key, value in turn.items() if not is_null(value)}
    speaker = str(message.pop("role", None) or message.pop("from", None)).strip().lower()
    if speaker not in ROLES:
        raise UserError(f"{column} has the role {speaker[:40]!r}. Use system, user, assistant or tool.")
    if CONTENT_FIELDS.isdisjoint(turn):
        raise UserError(f"A message in {column} has no content.")
    content = message.pop("content") if "content" in message else message.pop("value", "")
    if speaker == "function_call":  # ShareGPT gives a call as the turn's text
        message["tool_calls"], content = content, ""
    if is_parts(content) and (ROLES[speaker] != "tool" or is_all_text(content)):
        fields = as_fields(content, ROLES[speaker], column)
        content = fields.pop("content")
        if twice := [field for field in fields if message.get(field)]:
            raise UserError(f"A message in {column} has {twice[0]} both as a field and among its parts.")
        message |= fields
    if message:
        content = content if content != "" else message.pop("refusal", "")
        if media := [field for field in MEDIA if message.get(field)]:
            raise UserError(f"A message in {column} has `{media[0]}`, and padless trains on text alone.")
        calls = [message.pop(field, None) for field in ("tool_calls", "function_call")]
        if calls := listed(calls[0], "tool_calls") or listed(calls[1], "function_call"):
            message["tool_calls"] = [_call(call) for call in calls]
    return {"role": ROLES[speaker], "content": _content(content, ROLES[speaker], column), **message}


def listed(value: Any, column: str) -> list[Any]:
    """Calls or schemas: one or a list, whole or each as JSON text."""
    if not (value := from_json(value, column)):
        return []
    return [
        plain_numbers(from_json(item, column)) for item in (value if isinstance(value, list) else [value])
    ]


def _call(call: Any) -> dict[str, Any]:
    """Keys keep their order, since some templates print the call whole."""
    if isinstance(call, dict) and "function" not in call:
        function = {key: value for key, value in call.items() if key not in ("id", "type")}
        call = {"type": "function", "function": function} | ({"id": call["id"]} if "id" in call else {})
    if not (isinstance(call, dict) and isinstance(call["function"], dict) and call["function"].get("name")):
        raise UserError("A tool call needs its function's name.")
    function = call["function"]
    if function.get("arguments") is not None:
        return call
    other = next((key for key in ("parameters", "args", "input") if key in function), None)
    named = {key: value for key, value in function.items() if key != other}
    return call | {"function": named | {"arguments": function.get(other) or {}}}


def functions_as_tools(value: Any, column: str) -> list[Any]:
    functions = listed(value, column)
    if not all(isinstance(one, dict) and one.keys() & {"name", "function"} for one in functions):
        raise UserError(
            f"{column} must list schemas, each with a name. Or set data.ignore_columns=[{column}]."
        )
    return [one if "function" in one else {"type": "function", "function": one} for one in functions]


def as_history(value: Any, column: str) -> Messages:
    """Alpaca's pairs of a question and its reply, or messages."""
    history = (parsed(value) if value.strip() else []) if isinstance(value, str) else value or []
    if isinstance(history, list) and all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in history
    ):
        roles = ("user", "assistant")
        history = [{"role": role, "content": text} for pair in history for role, text in zip(roles, pair)]
    if not (isinstance(history, list) and all(isinstance(turn, dict) for turn in history)):
        raise UserError(
            f"{column} must be messages or [question, reply] pairs. Put other text below the prompt with "
            f"data.columns.input={column}, or leave it out with data.ignore_columns=[{column}]."
        )
    return as_messages(history, "user", column)


def weighed(turn: dict[str, Any]) -> dict[str, Any]:
    """The turn, with a `weight` of 0 if it is marked as context in any trainer's spelling."""
    for field in MASKS.keys() & turn.keys() if turn["role"] == "assistant" else ():
        if (flag := as_flag(turn[field])) is None:
            raise UserError(f"A message's {field} must be 0, 1, true or false, not {str(turn[field])[:40]}.")
        if flag == MASKS[field]:
            return turn | {"weight": 0}
    return turn


def _content(content: Any, role: str, column: str) -> str:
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
