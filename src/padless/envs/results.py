"""Validates what an environment's methods return, and converts it to text, messages and rewards."""

import json
import math
from typing import Any

from padless.batch import Messages
from padless.envs.context import excerpt

OBSERVATION_ROLES = ("user", "tool", "system")
FLOAT32_LIMIT = math.ldexp(1, 128)
# By the length of the tuple that a gym-style `step` returns.
_GYM_HINTS = {
    4: " Leave out gym's info.",
    5: " Leave out gym's info, and return `terminated or truncated` as done.",
}


class InvalidResult(Exception):
    """A method returned something unusable. The message is printed after the method's name."""


def parse_reset_result(result: Any) -> str | None:
    """Return the text that `reset` adds to the prompt, if any."""
    text = _extract_text(result)
    if result is not None and text is None:
        problem = f"must return text or None, not {excerpt(result)}."
        if isinstance(result, list) and len(result) == 2:
            problem += " If that is gym's (observation, info), return only the observation."
        raise InvalidResult(problem)
    return text


def parse_step_result(result: Any) -> tuple[Messages, float, bool]:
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
    return _parse_observation(observation, bool(done)), parse_reward(reward), bool(done)


def parse_reward(reward: Any) -> float:
    if not (isinstance(reward, int | float) and abs(reward) < FLOAT32_LIMIT):
        raise InvalidResult(f"must return a finite number as the reward, not {excerpt(reward)}.")
    return float(reward)


def parse_optional_reward(reward: Any) -> float | None:
    return None if reward is None else parse_reward(reward)


def parse_tool_result(result: Any) -> str:
    text = _extract_text(result)
    if text is None:
        raise InvalidResult(
            f"returned {excerpt(result)}, but padless can show the model only text. "
            "Return a string, or a list of text blocks."
        )
    return text


def _parse_observation(observation: Any, done: bool) -> Messages:
    if done and observation in (None, "", []):
        return []
    if isinstance(observation, str):
        return [{"role": "user", "content": observation}]
    if not (isinstance(observation, list) and observation):
        raise InvalidResult(
            f"must return text or a list of messages as the observation, not {excerpt(observation)}. "
            "The observation may be None only when the episode is done."
        )
    return [_parse_message(message) for message in observation]


def _parse_message(message: Any) -> dict[str, Any]:
    content = _extract_text(message.get("content")) if isinstance(message, dict) else None
    if content is None:
        raise InvalidResult(f"must give each message a role and text as its content, not {excerpt(message)}.")
    if message.get("role") not in OBSERVATION_ROLES:
        raise InvalidResult(
            f"returned a message with the role {excerpt(message.get('role'))}. Use one of "
            f"{', '.join(OBSERVATION_ROLES)}: only the model writes assistant turns."
        )
    # The other fields go to a JSON log, so objects become their `repr` and NaN becomes None.
    logged = json.loads(json.dumps(message | {"content": ""}, default=repr), parse_constant=lambda _: None)
    return logged | {"content": content}


def _extract_text(content: Any) -> str | None:
    """Return a string as it is, a list of text blocks joined, and None for anything else."""
    if isinstance(content, list) and all(isinstance(b, dict) and b.get("type") == "text" for b in content):
        texts = [block.get("text") for block in content]
        return "".join(texts) if all(isinstance(text, str) for text in texts) else None
    return content if isinstance(content, str) else None
