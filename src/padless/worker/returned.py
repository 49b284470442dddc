"""What an environment's methods return, in types that the trainer has and at a size that it can take."""

import pickle
from typing import Any

from padless.worker.files import plain
from padless.worker.protocol import Foreign, ListText, Role, TooLong

EXCERPT_CHARACTERS = 1000  # of a text that is over the limit


def for_trainer(result: Any, role: Role, limit: float) -> Any:
    """`limit` is the most characters that may be shown to the model."""
    if role == "close":
        return None
    if role == "tool":
        return _tool_result(result, limit)
    result = plain(result, _foreign)
    if role == "step" and isinstance(result, list) and result:
        return [_observation(result[0], limit), *(within(limit, each) for each in result[1:])]
    return within(limit, result)


def within(limit: float, value: Any) -> Any:
    """The value, or if it has over `limit` characters, its start as `TooLong`."""
    if (size := _characters(value)) <= limit or isinstance(value, TooLong):
        return value
    return TooLong(f"{str(value)[:EXCERPT_CHARACTERS]}... [too long for the model: {size:,} characters]")


def _observation(observation: Any, limit: float) -> Any:
    if not (isinstance(observation, list) and all(isinstance(each, dict) for each in observation)):
        return within(limit, observation)
    if isinstance(contents := within(limit, [each.get("content") for each in observation]), TooLong):
        return contents
    # Other fields only go to the log, so a long one is shortened and does not end the episode.
    return [
        {key: each if key == "content" else within(limit / len(observation), each) for key, each in m.items()}
        for m in observation
    ]


def _tool_result(result: Any, limit: float) -> Any:
    """`str(result)`, or the text of a list of content blocks."""
    if not isinstance(result, list):
        return within(limit, plain(str(result), _foreign))
    kinds = [each.get("type") if isinstance(each, dict) else None for each in result]
    if result and all(kind in ("text", "image") and kind in each for kind, each in zip(kinds, result)):
        if not all(kind == "text" and isinstance(each[kind], str) for kind, each in zip(kinds, result)):
            return within(limit, plain(result, _foreign))  # for the trainer to refuse
        text = "".join(each["text"] for each in result)
    else:
        text = str(result)
    if len(text) > limit:
        return within(limit, text)
    listed = ListText(text)
    try:
        listed.pickled = pickle.dumps(result)
    except Exception:  # an item such as a `sqlite3.Row`
        listed.pickled = pickle.dumps(plain(result))
    return listed


def _characters(value: Any) -> int:
    if isinstance(value, dict):
        return _characters([*value, *value.values()])
    if isinstance(value, list):
        return len(value) + sum(map(_characters, value))
    return len(value) if isinstance(value, str) else len(value.text) if isinstance(value, Foreign) else 0


def _foreign(value: Any) -> Any:
    return "".join(value) if isinstance(value, str) else Foreign(repr(value))
