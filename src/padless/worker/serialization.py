"""Converts what user code defines and returns to built-in types of bounded size.

The trainer never imports users' files, so it could not unpickle an instance of one of their classes.
"""

import inspect
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from padless.worker.protocol import CallKind, ForeignObject, ListText, OverlongText, Parameters

EXCERPT_CHARACTERS = 1000  # how much of an overlong text is kept for the log


def describe_parameters(signature: inspect.Signature) -> Parameters:
    return [(p.name, p.kind, p.default is p.empty) for p in signature.parameters.values()]


def describe_functions(module: Any) -> dict[str, Parameters]:
    """Return the parameters of every callable in the module, by name."""
    functions = {}
    for name, value in list(vars(module).items()):
        with suppress(Exception):  # most values are not callable, and a lazy proxy may raise anything
            functions[name] = describe_parameters(inspect.signature(value))
    return functions


def to_builtin(value: Any, fallback: Callable[[Any], Any] = str) -> Any:
    """Convert a value to dicts, lists, numbers and strings. `fallback` converts any other object."""
    if hasattr(value, "tolist"):  # a NumPy array or a tensor
        value = value.tolist()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {str(key): to_builtin(item, fallback) for key, item in value.items()}
    if isinstance(value, list | tuple | Iterator):
        return [to_builtin(item, fallback) for item in value]
    if hasattr(value, "__float__"):
        with suppress(TypeError):  # a SymPy symbol has the method but no value
            return float(value)
    return fallback(value)


def serialize_result(result: Any, kind: CallKind, max_characters: float) -> Any:
    """Convert the return value of an environment's method or tool for sending to the trainer."""
    if kind == "close":
        return None
    if kind == "tool":
        return _serialize_tool_result(result, max_characters)
    result = to_builtin(result, _wrap_foreign)
    if kind == "step" and isinstance(result, list) and result:
        observation, *rest = result
        return [
            _limit_observation(observation, max_characters),
            *(limit_length(value, max_characters) for value in rest),
        ]
    return limit_length(result, max_characters)


def limit_length(value: Any, max_characters: float) -> Any:
    """Return the value unchanged, or its beginning as `OverlongText` if it exceeds `max_characters`."""
    size = _count_characters(value)
    if size <= max_characters or isinstance(value, OverlongText):
        return value
    return OverlongText(f"{str(value)[:EXCERPT_CHARACTERS]}... [too long for the model: {size:,} characters]")


def _limit_observation(observation: Any, max_characters: float) -> Any:
    """Apply the length limit to an observation. In a list of messages, it covers all contents together."""
    if not (isinstance(observation, list) and all(isinstance(message, dict) for message in observation)):
        return limit_length(observation, max_characters)
    contents = limit_length([message.get("content") for message in observation], max_characters)
    if isinstance(contents, OverlongText):
        return contents
    # A message's other fields are only logged, so a long one is shortened and does not end the episode.
    return [
        {
            key: value if key == "content" else limit_length(value, max_characters / len(observation))
            for key, value in message.items()
        }
        for message in observation
    ]


def _serialize_tool_result(result: Any, max_characters: float) -> Any:
    """Return the text that the model reads: `str(result)`, or the joined text of a list of content blocks."""
    if not isinstance(result, list):
        return limit_length(to_builtin(str(result), _wrap_foreign), max_characters)
    if result and all(map(_is_content_block, result)):
        if not all(block["type"] == "text" and isinstance(block["text"], str) for block in result):
            return limit_length(to_builtin(result, _wrap_foreign), max_characters)  # the trainer rejects it
        text = "".join(block["text"] for block in result)
    else:
        text = str(result)
    if len(text) > max_characters:
        return limit_length(text, max_characters)
    list_text = ListText(text)
    try:
        list_text.pickled = pickle.dumps(result)
    except Exception:  # an item that cannot be pickled, such as a `sqlite3.Row`
        list_text.pickled = pickle.dumps(to_builtin(result))
    return list_text


def _is_content_block(item: Any) -> bool:
    """Return whether the item looks like `{"type": "text", "text": ...}` or its equivalent for an image."""
    return isinstance(item, dict) and item.get("type") in ("text", "image") and item["type"] in item


def _count_characters(value: Any) -> int:
    """Count the characters of all strings in a nested value, plus one for each item of a container."""
    if isinstance(value, dict):
        return _count_characters([*value, *value.values()])
    if isinstance(value, list):
        return len(value) + sum(map(_count_characters, value))
    if isinstance(value, ForeignObject):
        return len(value.text)
    return len(value) if isinstance(value, str) else 0


def _wrap_foreign(value: Any) -> Any:
    """Return a plain `str` for a subclass of it, and a `ForeignObject` for anything else."""
    return "".join(value) if isinstance(value, str) else ForeignObject(repr(value))
