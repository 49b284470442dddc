"""Validates what an environment's methods, its tools and an agent return, and turns it into messages."""

import json
import math
from collections.abc import Callable
from typing import Any

from padless.batch import Messages
from padless.envs.run_context import excerpt
from padless.images.identity import without_markers
from padless.worker.images import MediaPart
from padless.worker.protocol import OverlongText, is_text_block

OBSERVATION_ROLES = ("user", "tool", "system")
FLOAT32_LIMIT = math.ldexp(1, 128)
# Hints for a `step` that returns gym's 4-tuple or 5-tuple, keyed by the tuple's length.
_GYM_HINTS = {
    4: " Leave out gym's info.",
    5: " Leave out gym's info, and return `terminated or truncated` as done.",
}

MarkImage = Callable[[MediaPart], str]  # stores an image, and returns its marker


class InvalidResult(Exception):
    """An environment's method returned an invalid value.

    The message has no subject, as in "must return ...". The code that catches this error puts one in front,
    such as "step() in env.py".
    """


def parse_reset_result(mark: MarkImage, result: Any) -> str | None:
    """Return the text and images that `reset` adds to the prompt, if any."""
    text = _read_content(result, mark)
    if result is not None and text is None:
        problem = f"must return text, images or None, not {excerpt(result)}."
        if isinstance(result, list) and len(result) == 2:
            problem += " If that is gym's (observation, info), return only the observation."
        raise InvalidResult(problem)
    return text


def parse_step_result(mark: MarkImage, result: Any) -> tuple[Messages, float, bool]:
    """Return the observation as messages, the reward, and whether the episode is done."""
    length = len(result) if isinstance(result, list) else 0  # the worker sends a tuple as a list
    if length != 3:
        shown = excerpt(tuple(result) if length else result)
        raise InvalidResult(
            f"must return (observation, reward, done), not {shown}.{_GYM_HINTS.get(length, '')}"
        )
    observation, reward, done = result
    if done not in (True, False):
        raise InvalidResult(f"must return True or False as done, not {excerpt(done)}.")
    return _parse_observation(observation, bool(done), mark), _parse_reward(reward), bool(done)


def _parse_reward(reward: Any) -> float:
    if not (isinstance(reward, int | float) and abs(reward) < FLOAT32_LIMIT):
        raise InvalidResult(f"must return a finite number as the reward, not {excerpt(reward)}.")
    return float(reward)


def parse_optional_reward(reward: Any) -> float | None:
    return None if reward is None else _parse_reward(reward)


def parse_agent_result(result: Any) -> tuple[float | None, dict[str, Any]]:
    """Return an agent's reward, and the other values that it wants logged."""
    extra = dict(result) if isinstance(result, dict) else {"score": result}
    try:
        return parse_optional_reward(extra.pop("score", math.nan)), _to_json(extra)
    except InvalidResult:
        raise InvalidResult(
            f"must return a finite number, a dict with one under `score`, or None, not {excerpt(result)}."
        ) from None


def _to_json(value: Any) -> Any:
    """Return the value as a JSON log can hold it: objects become their `repr`, and NaN becomes None."""
    return json.loads(json.dumps(value, default=repr), parse_constant=lambda _: None)


def parse_tool_result(mark: MarkImage, result: Any) -> str:
    text = _read_content(result, mark)
    assert text is not None, "the worker turns all but a tool's images into text"
    return text


def _parse_observation(observation: Any, done: bool, mark: MarkImage) -> Messages:
    if done and observation in (None, "", []):
        return []
    if isinstance(observation, str):
        return [{"role": "user", "content": _read_content(observation, mark)}]
    if not (isinstance(observation, list) and observation):
        raise InvalidResult(
            f"must return text, images or a list of messages as the observation, not {excerpt(observation)}. "
            "The observation may be None only when the episode is done."
        )
    return [_parse_message(message, mark) for message in observation]


def _parse_message(message: Any, mark: MarkImage) -> dict[str, Any]:
    content = _read_content(message.get("content"), mark) if isinstance(message, dict) else None
    if content is None:
        raise InvalidResult(
            f"must give each message a role and text or images as its content, not {excerpt(message)}."
        )
    if message.get("role") not in OBSERVATION_ROLES:
        raise InvalidResult(
            f"returned a message with the role {excerpt(message.get('role'))}. Use one of "
            f"{', '.join(OBSERVATION_ROLES)}: only the model writes assistant turns."
        )
    return without_markers(_to_json(message | {"content": ""})) | {"content": content}


def _read_content(content: Any, mark: MarkImage) -> str | None:
    """Return a string, an image or a list of content parts as one string, and None for anything else."""
    if isinstance(content, str):
        text = without_markers(content)
        return OverlongText(text) if isinstance(content, OverlongText) else text
    parts = content if isinstance(content, list) else [content]
    texts = []
    for part in parts:
        if isinstance(part, MediaPart):
            texts.append(mark(part))
        elif isinstance(content, list) and is_text_block(part):
            texts.append(without_markers(part["text"]))
        elif isinstance(part, str):
            texts.append(without_markers(part))
        else:
            return None
    return "".join(texts)
