"""MERGED: write this module's docstring."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple
from uuid import uuid4

from padless.batch import Kind, Messages

Message = dict[str, Any]
# Put into a turn's content, to find that place in the rendered text.
SENTINEL = uuid4().hex


class UnusableRow(Exception):
    """A well-formed row with nothing to train on. It is dropped and counted under this reason."""


# MERGED: The one form that every row takes: a prompt, and the turns that follow it.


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


def build_dialogue(prompt: Messages, replies: list[Messages]) -> Dialogue:
    """A prompt that ends in the assistant's words is the start of the reply."""
    last = prompt[-1] if prompt else {}
    if last.get("role") != "assistant" or "tool_calls" in last:
        return Dialogue(prompt, replies)
    if any(reply and reply[0]["role"] != "assistant" for reply in replies):
        return Dialogue(prompt, replies)
    if last == {"role": "assistant", "content": ""}:
        return Dialogue(prompt[:-1], replies)
    return Dialogue(prompt, replies, continues=True)


def split_conversation(turns: Messages, kind: Kind) -> Dialogue:
    """Imitation learns every reply; generation is asked for the last."""
    replies = [n for n, turn in enumerate(turns) if turn["role"] == "assistant" and n > 0]
    if kind == "replies":
        first = next((n for n, turn in enumerate(turns) if turn["role"] == "user"), 0)
        start = next((n for n in replies if n > first), len(turns))
    else:
        start = len(turns) - (len(turns) - 1 in replies)
    return Dialogue(turns[:start], [turns[start:]] if turns[start:] else [])


# MERGED: A reply's reasoning, which data gives in a field or between tags in the content.

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class ReasoningTags(NamedTuple):
    opener: str
    closer: str
    gap: str  # between the closer and the answer

    def around(self, reasoning: str) -> str:
        return f"{self.opener}\n{reasoning.strip()}\n{self.closer}{self.gap}"


_THINK_TAGS = ReasoningTags("<think>", "</think>", "\n\n")
_GEMMA_TAGS = ReasoningTags("<|channel>thought", "<channel|>", "")


def find_reasoning_tags(template: str) -> ReasoningTags | None:
    """The tags that a template knows. To any other template, tags are text."""
    return next(
        (tags for tags in (_THINK_TAGS, _GEMMA_TAGS) if tags.opener in template or tags.closer in template),
        None,
    )


class ReplyParts(NamedTuple):
    reasoning: str
    answer: str
    block: str = ""  # the content up to the answer, where the reasoning is there


def split_reply(turn: dict[str, Any], tags: ReasoningTags | None) -> ReplyParts:
    content = turn.get("content") or ""
    if len(turn) > 2 or "content" not in turn:
        for field in REASONING_FIELDS:
            if turn.get(field):
                return ReplyParts(str(turn[field]), content)
    if tags and tags.closer in content:
        reasoning, _, answer = content.partition(tags.closer)
        # Data that was written for a prompt that opens the block has no opener.
        reasoning, answer = reasoning.lstrip().removeprefix(tags.opener), answer.lstrip()
        if tags.opener not in reasoning:
            return ReplyParts(reasoning, answer, content[: len(content) - len(answer)])
    return ReplyParts("", content)
