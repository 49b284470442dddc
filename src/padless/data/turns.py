"""The one form that every row takes: a prompt, and the turns that follow it."""

from dataclasses import dataclass, field
from typing import Any

from padless.batch import Kind, Messages


@dataclass(slots=True)
class Dialogue:
    prompt: Messages
    replies: list[Messages]  # none, one, or the chosen and the rejected; each may run for several turns
    written: str | Messages = ""  # the prompt as the data has it
    tools: Any = None
    raw: bool = False  # running text, to which no chat template applies
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # the row's own, over the run's
    continues: bool = False  # the prompt's last turn is the assistant's, and the first reply goes on with it
    digest: int = 0  # of the messages before a system prompt or a template is added. Copies of a row share it


def one_turn(role: str, content: str) -> Messages:
    return [{"role": role, "content": content}]


def is_blank(turns: Messages) -> bool:
    return not any(turn["content"].strip() or "tool_calls" in turn for turn in turns)


def asked(prompt: Messages, replies: list[Messages]) -> Dialogue:
    """A prompt that ends in the assistant's words is the start of the reply."""
    last = prompt[-1] if prompt else {}
    if last.get("role") != "assistant" or "tool_calls" in last:
        return Dialogue(prompt, replies)
    if any(reply and reply[0]["role"] != "assistant" for reply in replies):
        return Dialogue(prompt, replies)
    if last == {"role": "assistant", "content": ""}:
        return Dialogue(prompt[:-1], replies)
    return Dialogue(prompt, replies, continues=True)


def conversation(turns: Messages, kind: Kind) -> Dialogue:
    """Imitation learns every reply; generation is asked for the last."""
    replies = [n for n, turn in enumerate(turns) if turn["role"] == "assistant" and n > 0]
    if kind == "replies":
        first = next((n for n, turn in enumerate(turns) if turn["role"] == "user"), 0)
        start = next((n for n in replies if n > first), len(turns))
    else:
        start = len(turns) - (len(turns) - 1 in replies)
    return Dialogue(turns[:start], [turns[start:]] if turns[start:] else [])
