"""A reply's reasoning, which data gives in a field or between tags in the content."""

from typing import Any, NamedTuple

FIELDS = ("reasoning_content", "thinking", "reasoning")


class Tags(NamedTuple):
    opener: str
    closer: str
    gap: str  # between the closer and the answer

    def around(self, reasoning: str) -> str:
        return f"{self.opener}\n{reasoning.strip()}\n{self.closer}{self.gap}"


THINK = Tags("<think>", "</think>", "\n\n")
GEMMA = Tags("<|channel>thought", "<channel|>", "")


def tags_of(template: str) -> Tags | None:
    """The tags that a template knows. To any other template, tags are text."""
    return next((tags for tags in (THINK, GEMMA) if tags.opener in template or tags.closer in template), None)


class Parts(NamedTuple):
    reasoning: str
    answer: str
    block: str = ""  # the content up to the answer, where the reasoning is there


def parts_of(turn: dict[str, Any], tags: Tags | None) -> Parts:
    content = turn.get("content") or ""
    if len(turn) > 2 or "content" not in turn:
        for field in FIELDS:
            if turn.get(field):
                return Parts(str(turn[field]), content)
    if tags and tags.closer in content:
        reasoning, _, answer = content.partition(tags.closer)
        # Data that was written for a prompt that opens the block has no opener.
        reasoning, answer = reasoning.lstrip().removeprefix(tags.opener), answer.lstrip()
        if tags.opener not in reasoning:
            return Parts(reasoning, answer, content[: len(content) - len(answer)])
    return Parts("", content)
