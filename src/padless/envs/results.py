"""Checking what an environment's methods return."""

import json
import math
from typing import Any

from padless.batch import Messages
from padless.envs.context import excerpt

ROLES = ("user", "tool", "system")


class InvalidResult(Exception):
    """The message follows the method's name."""


def parse_reset_result(result: Any) -> str | None:
    if result is not None and _text(result) is None:
        is_gym = isinstance(result, list) and len(result) == 2
        fix = " Of gym's (observation, info), return the first." * is_gym
        raise InvalidResult(f"must return text or None, not {excerpt(result)}.{fix}")
    return _text(result)


def parse_step_result(result: Any) -> tuple[Messages, float, bool]:
    size = len(result) if isinstance(result, list) else 0
    if size != 3:
        fixes = {4: " Leave out gym's info.", 5: " Of gym's five, return `terminated or truncated` as done."}
        shown = excerpt(tuple(result) if size else result)
        raise InvalidResult(f"must return (observation, reward, done), not {shown}.{fixes.get(size, '')}")
    observation, reward, done = result
    if done not in (True, False):
        raise InvalidResult(f"must return True or False as done, not {excerpt(done)}.")
    return _observation(observation, bool(done)), parse_reward(reward), bool(done)


def parse_reward(reward: Any) -> float:
    if not (isinstance(reward, int | float) and abs(reward) < math.ldexp(1, 128)):  # within fp32
        raise InvalidResult(f"must return a finite number as the reward, not {excerpt(reward)}.")
    return float(reward)


def parse_tool_result(result: Any) -> str:
    if (text := _text(result)) is None:
        raise InvalidResult(f"returned {excerpt(result)}, but a model here reads text alone.")
    return text


def _observation(observation: Any, done: bool) -> Messages:
    if done and observation in (None, "", []):
        return []
    if isinstance(observation, str):
        return [{"role": "user", "content": observation}]
    if not (isinstance(observation, list) and observation):
        raise InvalidResult(
            f"must return text or a list of messages as the observation, not {excerpt(observation)}. "
            "It may be None once the episode is done."
        )
    return [_message(message) for message in observation]


def _message(message: Any) -> dict[str, Any]:
    if not isinstance(message, dict) or (content := _text(message.get("content"))) is None:
        raise InvalidResult(f"must give each message a role and text as its content, not {excerpt(message)}.")
    if message.get("role") not in ROLES:
        raise InvalidResult(
            f"returned a message with the role {excerpt(message.get('role'))}. An observation's roles are "
            f"{', '.join(ROLES)}: the assistant's turns are the model's."
        )
    # Its other fields are logged too, and JSON has neither objects nor NaN.
    logged = json.loads(json.dumps(message | {"content": ""}, default=repr), parse_constant=lambda _: None)
    return logged | {"content": content}


def _text(content: Any) -> str | None:
    """Of a string, or of blocks that are all text."""
    if isinstance(content, list) and all(isinstance(b, dict) and b.get("type") == "text" for b in content):
        texts = [block.get("text") for block in content]
        return "".join(texts) if all(isinstance(text, str) for text in texts) else None
    return content if isinstance(content, str) else None
