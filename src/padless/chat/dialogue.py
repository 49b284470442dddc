"""`Dialogue`, the one form that every row of data takes, and the reasoning within an assistant message."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple
from uuid import uuid4

from padless.batch import Kind, Messages

Message = dict[str, Any]

# A word that occurs in no data. It is put into a message to find that spot in the rendered text.
SENTINEL = uuid4().hex
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class UnusableRow(Exception):
    """Raised for a well-formed row with nothing to train on, which is dropped and counted.

    The message is the reason, worded to follow "dropped 3 rows", such as "with no reply".
    """


@dataclass(slots=True)
class Dialogue:
    """A row of data as a prompt and the replies to it, before any chat template is applied."""

    prompt: Messages
    replies: list[Messages]  # none, one, or the chosen and the rejected; each may have several messages
    original_prompt: str | Messages = ""  # as the row gives it, without a system prompt or prompt template
    tools: Any = None
    raw: bool = False  # plain text, to which no chat template applies
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # the row's, which override the run's
    continues: bool = False  # the prompt ends in an assistant message (a prefill), which the reply continues
    digest: int = 0  # of the original messages, so that duplicate rows have the same digest


def one_turn(role: str, content: str) -> Messages:
    return [{"role": role, "content": content}]


def is_blank(messages: Messages) -> bool:
    return not any(message["content"].strip() or "tool_calls" in message for message in messages)


def build_dialogue(prompt: Messages, replies: list[Messages]) -> Dialogue:
    """Combine a prompt with its replies. A final assistant message in the prompt is treated as a prefill."""
    last = prompt[-1] if prompt else {}
    if last.get("role") != "assistant" or "tool_calls" in last:
        return Dialogue(prompt, replies)
    if any(reply and reply[0]["role"] != "assistant" for reply in replies):
        return Dialogue(prompt, replies)
    if last == {"role": "assistant", "content": ""}:
        return Dialogue(prompt[:-1], replies)
    return Dialogue(prompt, replies, continues=True)


def split_conversation(messages: Messages, kind: Kind) -> Dialogue:
    """Split a conversation into a prompt and a reply.

    SFT trains on every assistant message, so its reply starts at the first one that follows a user message.
    For other kinds of data, only a final assistant message is the reply.
    """
    replies = [n for n, message in enumerate(messages) if message["role"] == "assistant" and n > 0]
    start = len(messages)
    if kind == "replies":
        first_user = next((n for n, message in enumerate(messages) if message["role"] == "user"), 0)
        start = next((n for n in replies if n > first_user), start)
    elif len(messages) - 1 in replies:
        start -= 1
    return Dialogue(messages[:start], [messages[start:]] if messages[start:] else [])


class ReasoningTags(NamedTuple):
    """The tags that enclose a model's reasoning, such as `<think>` and `</think>`."""

    opener: str
    closer: str
    gap: str  # the text between the closer and the answer

    def wrap(self, reasoning: str) -> str:
        return f"{self.opener}\n{reasoning.strip()}\n{self.closer}{self.gap}"


_KNOWN_TAGS = (
    ReasoningTags("<think>", "</think>", "\n\n"),
    ReasoningTags("<|channel>thought", "<channel|>", ""),  # Gemma
)


def find_reasoning_tags(template: str) -> ReasoningTags | None:
    """Return the reasoning tags that a chat template's source mentions. Without any, tags are plain text."""
    return next((tags for tags in _KNOWN_TAGS if tags.opener in template or tags.closer in template), None)


class ReplyParts(NamedTuple):
    """An assistant message's reasoning and its answer."""

    reasoning: str
    answer: str
    block: str = ""  # the content before the answer, tags included, if the reasoning is in the content


def split_reply(message: Message, tags: ReasoningTags | None) -> ReplyParts:
    """Separate a reply's answer from its reasoning, which is in a field or between `tags` in the content."""
    content = message.get("content") or ""
    if len(message) > 2 or "content" not in message:  # most messages have only a role and content
        for name in REASONING_FIELDS:
            if message.get(name):
                return ReplyParts(str(message[name]), content)
    if tags and tags.closer in content:
        reasoning, _, answer = content.partition(tags.closer)
        # The opener is missing from data that was generated after a prompt that opens the block.
        reasoning, answer = reasoning.lstrip().removeprefix(tags.opener), answer.lstrip()
        if tags.opener not in reasoning:
            return ReplyParts(reasoning, answer, content[: len(content) - len(answer)])
    return ReplyParts("", content)
