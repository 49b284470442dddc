"""A message's content as a list of typed parts, as OpenAI, Anthropic and LlamaFactory write it."""

from typing import Any, TypeGuard

from padless.data.rows import listing
from padless.errors import UserError

TEXT = ("text", "input_text", "output_text", "refusal")
REASONING = ("reasoning", "thinking", "reasoning_text")
CALL = ("tool_call", "tool_use", "function_call")
RESULT = "tool_result"
_ORDER = (REASONING, TEXT, CALL)  # in which chat templates write a reply
_MEDIA = {"image": "an image", "audio": "audio", "video": "a video"}


def is_parts(content: Any) -> TypeGuard[list[dict[str, Any]]]:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def is_all_text(parts: list[dict[str, Any]]) -> bool:
    return all(part["type"] in TEXT for part in parts)


def as_fields(parts: list[dict[str, Any]], role: str, column: str) -> dict[str, Any]:
    """The message's `content`, and a reply's `reasoning_content` and `tool_calls` if it has any."""
    readable = (*REASONING, *TEXT, *CALL) if role == "assistant" else TEXT
    for part in parts:
        if part["type"] not in readable:
            raise _refusal(str(part["type"])[:40], role, column, readable)
    places = [next(n for n, kinds in enumerate(_ORDER) if part["type"] in kinds) for part in parts]
    if places != sorted(places):
        raise UserError(
            f"A reply in {column} has its parts in the order {listing(part['type'] for part in parts)}. "
            "A chat template writes the reasoning, then the text, then the calls. Split it into messages."
        )
    reasoning, texts, calls = ([part for part in parts if part["type"] in kinds] for kinds in _ORDER)
    fields: dict[str, Any] = {"content": "".join(_text(part, column) for part in texts)}
    if reasoning:
        fields["reasoning_content"] = "".join(_text(part, column) for part in reasoning)
    if calls:
        fields["tool_calls"] = [part.get("value") or part | {"type": "function"} for part in calls]
    return fields


def with_results_apart(turn: Any) -> list[Any]:
    """Anthropic's format has tools' results as the first parts of a user's message."""
    if not (isinstance(turn, dict) and turn.get("role") == "user" and is_parts(parts := turn.get("content"))):
        return [turn]
    results = [
        {
            "role": "tool",
            "content": part.get("content", part.get("value")),
            "tool_call_id": part.get("tool_use_id"),
        }
        for part in parts
        if part["type"] == RESULT
    ]
    others = [part for part in parts if part["type"] != RESULT]
    return [*results, turn | {"content": others}] if others or not results else results


def _text(part: dict[str, Any], column: str) -> str:
    keys = [key for key in ("text", "value", "content", part["type"]) if key in part]
    value = next((part[key] for key in keys if part[key] is not None), "")
    if is_parts(value):  # Mistral nests its reasoning
        return str(as_fields(value, "user", column)["content"])
    # Arrow drops a null `text`, which leaves the type alone.
    if isinstance(value, list | dict | bytes) or not (keys or len(part) == 1):
        raise UserError(
            f"A part of type {part['type']!r} in {column} needs a string as its `text` or `value`."
        )
    return str(value)


def _refusal(kind: str, role: str, column: str, readable: tuple[str, ...]) -> UserError:
    if what := next((words for name, words in _MEDIA.items() if name in kind), None):
        return UserError(
            f"{column} holds {what} (a part of type {kind!r}), and padless trains on text alone."
        )
    return UserError(
        f"{column} has a part of type {kind!r} in a message of the {role}. padless reads these types there: "
        f"{', '.join(readable)}. Convert the part, or remove it."
    )
