"""MERGED: write this module's docstring."""

import json
from typing import Any, TypeGuard

from padless.batch import Messages
from padless.chat.fields import (
    CONTENT_FIELDS,
    ROLES,
    format_names,
    is_null,
    parse_flag,
    parse_literal,
    parse_structured,
    to_plain_floats,
)
from padless.errors import UserError

MEDIA_NAMES = ("image", "images", "audio", "audios", "video", "videos")  # as names of columns and of fields


MAX_MESSAGES = 1_000


# MERGED: A message's content as a list of typed parts, as OpenAI, Anthropic and LlamaFactory write it.

_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_REASONING_TYPES = ("reasoning", "thinking", "reasoning_text")
_CALL_TYPES = ("tool_call", "tool_use", "function_call")
_RESULT_TYPE = "tool_result"
_PART_ORDER = (_REASONING_TYPES, _TEXT_TYPES, _CALL_TYPES)  # in which chat templates write a reply
_MEDIA_NOUNS = {"image": "an image", "audio": "audio", "video": "a video"}


def _is_part_list(content: Any) -> TypeGuard[list[dict[str, Any]]]:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _is_all_text(parts: list[dict[str, Any]]) -> bool:
    return all(part["type"] in _TEXT_TYPES for part in parts)


def _parts_to_fields(parts: list[dict[str, Any]], role: str, column: str) -> dict[str, Any]:
    """The message's `content`, and a reply's `reasoning_content` and `tool_calls` if it has any."""
    readable = (*_REASONING_TYPES, *_TEXT_TYPES, *_CALL_TYPES) if role == "assistant" else _TEXT_TYPES
    for part in parts:
        if part["type"] not in readable:
            raise _unsupported_part_error(str(part["type"])[:40], role, column, readable)
    places = [next(n for n, kinds in enumerate(_PART_ORDER) if part["type"] in kinds) for part in parts]
    if places != sorted(places):
        raise UserError(
            f"A reply in {column} has its parts in the order {format_names(part['type'] for part in parts)}. "
            "A chat template writes the reasoning, then the text, then the calls. Split it into messages."
        )
    reasoning, texts, calls = ([part for part in parts if part["type"] in kinds] for kinds in _PART_ORDER)
    fields: dict[str, Any] = {"content": "".join(_read_part_text(part, column) for part in texts)}
    if reasoning:
        fields["reasoning_content"] = "".join(_read_part_text(part, column) for part in reasoning)
    if calls:
        fields["tool_calls"] = [part.get("value") or part | {"type": "function"} for part in calls]
    return fields


def _split_tool_results(turn: Any) -> list[Any]:
    """Anthropic's format has tools' results as the first parts of a user's message."""
    if not (
        isinstance(turn, dict) and turn.get("role") == "user" and _is_part_list(parts := turn.get("content"))
    ):
        return [turn]
    results = [
        {
            "role": "tool",
            "content": part.get("content", part.get("value")),
            "tool_call_id": part.get("tool_use_id"),
        }
        for part in parts
        if part["type"] == _RESULT_TYPE
    ]
    others = [part for part in parts if part["type"] != _RESULT_TYPE]
    return [*results, turn | {"content": others}] if others or not results else results


def _read_part_text(part: dict[str, Any], column: str) -> str:
    keys = [key for key in ("text", "value", "content", part["type"]) if key in part]
    value = next((part[key] for key in keys if part[key] is not None), "")
    if _is_part_list(value):  # Mistral nests its reasoning
        return str(_parts_to_fields(value, "user", column)["content"])
    # Arrow drops a null `text`, which leaves the type alone.
    if isinstance(value, list | dict | bytes) or not (keys or len(part) == 1):
        raise UserError(
            f"A part of type {part['type']!r} in {column} needs a string as its `text` or `value`."
        )
    return str(value)


def _unsupported_part_error(kind: str, role: str, column: str, readable: tuple[str, ...]) -> UserError:
    if what := next((words for name, words in _MEDIA_NOUNS.items() if name in kind), None):
        return UserError(
            f"{column} holds {what} (a part of type {kind!r}), and padless trains on text alone."
        )
    return UserError(
        f"{column} has a part of type {kind!r} in a message of the {role}. padless reads these types there: "
        f"{', '.join(readable)}. Convert the part, or remove it."
    )


# MERGED: The ways that people write a conversation, brought to lists of `role` and `content`.

# The fields that take a reply out of the loss, each with the value that does so.
MASK_FIELDS = {
    **dict.fromkeys(("weight", "loss", "loss_mask", "loss_scale", "loss_weight", "train", "training"), False),
    "masked": True,
}


def to_text(value: Any, column: str) -> str:
    """A scalar as it was written. Null, and the NaN that pandas writes for it, are empty."""
    if isinstance(value, str):
        return value
    if isinstance(value, list | dict | bytes):
        raise UserError(f"{column} must be text, not a {type(value).__name__}.")
    if is_null(value):
        return ""
    return json.dumps(value) if isinstance(value, bool) else str(value)


def read_input(value: Any, column: str) -> str:
    if isinstance(value, list | dict):
        raise UserError(
            f"{column} must be text to go below the prompt. Place it with data.prompt_template, or leave it "
            f"out with data.ignore_columns=[{column}]."
        )
    return to_text(value, column)


def to_messages(value: Any, role: str, column: str) -> Messages:
    """Text is one turn of `role`."""
    if not isinstance(value, list | dict):
        return [{"role": role, "content": to_text(value, column)}]
    turns = value if isinstance(value, list) else [value]
    if len(turns) > MAX_MESSAGES:
        raise UserError(f"{column} is over the limit of {MAX_MESSAGES:,} messages.")
    return [_normalise_message(each, column) for turn in turns for each in _split_tool_results(turn)]


def _normalise_message(turn: Any, column: str) -> dict[str, Any]:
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
    if _is_part_list(content) and (ROLES[speaker] != "tool" or _is_all_text(content)):
        fields = _parts_to_fields(content, ROLES[speaker], column)
        content = fields.pop("content")
        if twice := [field for field in fields if message.get(field)]:
            raise UserError(f"A message in {column} has {twice[0]} both as a field and among its parts.")
        message |= fields
    if message:
        content = content if content != "" else message.pop("refusal", "")
        if media := [field for field in MEDIA_NAMES if message.get(field)]:
            raise UserError(f"A message in {column} has `{media[0]}`, and padless trains on text alone.")
        calls = [message.pop(field, None) for field in ("tool_calls", "function_call")]
        if calls := parse_list(calls[0], "tool_calls") or parse_list(calls[1], "function_call"):
            message["tool_calls"] = [_normalise_call(call) for call in calls]
    return {"role": ROLES[speaker], "content": _read_content(content, ROLES[speaker], column), **message}


def parse_list(value: Any, column: str) -> list[Any]:
    """Calls or schemas: one or a list, whole or each as JSON text."""
    if not (value := parse_structured(value, column)):
        return []
    return [
        to_plain_floats(parse_structured(item, column))
        for item in (value if isinstance(value, list) else [value])
    ]


def _normalise_call(call: Any) -> dict[str, Any]:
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
    functions = parse_list(value, column)
    if not all(isinstance(one, dict) and one.keys() & {"name", "function"} for one in functions):
        raise UserError(
            f"{column} must list schemas, each with a name. Or set data.ignore_columns=[{column}]."
        )
    return [one if "function" in one else {"type": "function", "function": one} for one in functions]


def read_history(value: Any, column: str) -> Messages:
    """Alpaca's pairs of a question and its reply, or messages."""
    history = (parse_literal(value) if value.strip() else []) if isinstance(value, str) else value or []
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
    return to_messages(history, "user", column)


def normalise_weight(turn: dict[str, Any]) -> dict[str, Any]:
    """The turn, with a `weight` of 0 if it is marked as context in any trainer's spelling."""
    for field in MASK_FIELDS.keys() & turn.keys() if turn["role"] == "assistant" else ():
        if (flag := parse_flag(turn[field])) is None:
            raise UserError(f"A message's {field} must be 0, 1, true or false, not {str(turn[field])[:40]}.")
        if flag == MASK_FIELDS[field]:
            return turn | {"weight": 0}
    return turn


def _read_content(content: Any, role: str, column: str) -> str:
    if role == "tool" and isinstance(content, list | dict):
        return json.dumps(content, ensure_ascii=False, default=str)
    return to_text(content, f"The content of a message in {column}")


def convert_arguments(kind: type, messages: Messages) -> Messages:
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
