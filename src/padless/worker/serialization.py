"""Putting what users' files hold and return into built-in types."""

import inspect
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from padless.worker.protocol import CallKind, ForeignObject, ListText, OverlongText, Parameters


def describe_parameters(signature: inspect.Signature) -> Parameters:
    return [(each.name, each.kind, each.default is each.empty) for each in signature.parameters.values()]


def describe_functions(module: Any) -> dict[str, Parameters]:
    found = {}
    for name, value in list(vars(module).items()):
        with suppress(Exception):  # most are not the reward, and a lazy proxy may raise anything
            found[name] = describe_parameters(inspect.signature(value))
    return found


def to_builtin(value: Any, other: Callable[[Any], Any] = str) -> Any:
    """So that the trainer needs none of the file's classes to read it."""
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's and torch's
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {str(key): to_builtin(each, other) for key, each in value.items()}
    if isinstance(value, list | tuple | Iterator):
        return [to_builtin(each, other) for each in value]
    if hasattr(value, "__float__"):
        with suppress(TypeError):  # SymPy's symbols have the method too
            return float(value)
    return other(value)


# MERGED: What an environment's methods return, in types that the trainer has and at a size that it can take.

EXCERPT_CHARACTERS = 1000  # of a text that is over the limit


def serialize_result(result: Any, role: CallKind, limit: float) -> Any:
    """`limit` is the most characters that may be shown to the model."""
    if role == "close":
        return None
    if role == "tool":
        return _serialize_tool_result(result, limit)
    result = to_builtin(result, _wrap_foreign)
    if role == "step" and isinstance(result, list) and result:
        return [_limit_observation(result[0], limit), *(limit_length(limit, each) for each in result[1:])]
    return limit_length(limit, result)


def limit_length(limit: float, value: Any) -> Any:
    """The value, or if it has over `limit` characters, its start as `OverlongText`."""
    if (size := _count_characters(value)) <= limit or isinstance(value, OverlongText):
        return value
    return OverlongText(f"{str(value)[:EXCERPT_CHARACTERS]}... [too long for the model: {size:,} characters]")


def _limit_observation(observation: Any, limit: float) -> Any:
    if not (isinstance(observation, list) and all(isinstance(each, dict) for each in observation)):
        return limit_length(limit, observation)
    if isinstance(
        contents := limit_length(limit, [each.get("content") for each in observation]), OverlongText
    ):
        return contents
    # Other fields only go to the log, so a long one is shortened and does not end the episode.
    return [
        {
            key: each if key == "content" else limit_length(limit / len(observation), each)
            for key, each in m.items()
        }
        for m in observation
    ]


def _serialize_tool_result(result: Any, limit: float) -> Any:
    """`str(result)`, or the text of a list of content blocks."""
    if not isinstance(result, list):
        return limit_length(limit, to_builtin(str(result), _wrap_foreign))
    kinds = [each.get("type") if isinstance(each, dict) else None for each in result]
    if result and all(kind in ("text", "image") and kind in each for kind, each in zip(kinds, result)):
        if not all(kind == "text" and isinstance(each[kind], str) for kind, each in zip(kinds, result)):
            return limit_length(limit, to_builtin(result, _wrap_foreign))  # for the trainer to refuse
        text = "".join(each["text"] for each in result)
    else:
        text = str(result)
    if len(text) > limit:
        return limit_length(limit, text)
    listed = ListText(text)
    try:
        listed.pickled = pickle.dumps(result)
    except Exception:  # an item such as a `sqlite3.Row`
        listed.pickled = pickle.dumps(to_builtin(result))
    return listed


def _count_characters(value: Any) -> int:
    if isinstance(value, dict):
        return _count_characters([*value, *value.values()])
    if isinstance(value, list):
        return len(value) + sum(map(_count_characters, value))
    return (
        len(value) if isinstance(value, str) else len(value.text) if isinstance(value, ForeignObject) else 0
    )


def _wrap_foreign(value: Any) -> Any:
    return "".join(value) if isinstance(value, str) else ForeignObject(repr(value))
