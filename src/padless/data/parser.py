"""Reading what a model wrote as reasoning, text and tool calls. No text makes it raise."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import regex

from padless.data.calls import Call, CallFormat, CallReader, Match
from padless.data.chat import Chat
from padless.data.reasoning import FIELDS, tags_of
from padless.data.response_templates import CALLS, ResponseTemplate

# A prompt's last characters, which hold all that it has written of the reply.
_PROMPT_END = 200


class Parsed(NamedTuple):
    reasoning: str | None  # empty for an empty block, None for no block
    text: str
    calls: list[Call]


class Parser:
    """Without `tools`, what looks like a call stays text. Raises ValueError for a faulty `template`.

    `first_prompt` is any question, rendered for generation.
    """

    def __init__(
        self, chat: Chat, template: ResponseTemplate | None, tools: list[Any] | None, first_prompt: str
    ) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self.tokenizer = chat.tokenizer
        self.tags = tags_of(chat.template.source)
        self.around = ("", "")  # what the chat template writes around an answer, such as <|END_RESPONSE|>
        self._calls = self._rest = None
        self._prefill = ""
        self._fields: list[Any] = []  # those with an opener
        if template is None:
            return
        whole = load_response_template(template)
        self._fields = [field for field in whole.fields.values() if field.open_re]
        if whole.start_anchor_re.search(first_prompt):
            prefill = whole.truncate_past_last_anchor(first_prompt)
            # A block that the prompt closes, as when thinking is off, is no part of the reply.
            if not any(field.close_re and field.close_re.search(prefill) for field in self._fields):
                self._prefill = prefill
        if tools and CALLS in whole.fields:
            self._calls = CallFormat(chat.tokenizer, template, tools)
        others = {
            key: field | {"optional": True} for key, field in template["fields"].items() if key != CALLS
        }
        self._rest = load_response_template(template | {"fields": others or {"content": {}}})
        if others.keys() & set(FIELDS):
            self.tags = None

    def begun(self, prompt: str) -> str:
        """What a generation prompt has written of the reply, such as `<think>`.

        It is not all that follows the last `start_anchor`: after a tool's result, some chat templates write
        no new anchor, and the last one is before the call that has just been run.
        """
        end = prompt[-_PROMPT_END:]
        if self.tags:
            opens = end.rstrip().endswith(self.tags.opener)
            return end[end.rindex(self.tags.opener) :] if opens else ""
        if self._prefill and prompt.endswith(self._prefill):
            return self._prefill
        openers = (match for field in self._fields for match in field.open_re.finditer(end))
        return next((end[m.start() :] for m in openers if m[0].strip() and not end[m.end() :].strip()), "")

    def parse(self, text: str, terminator: str) -> Parsed:
        reasoning, text = self._split_reasoning(text, terminator)
        if self._rest is None:
            return Parsed(reasoning, text.removeprefix(self.around[0]).removesuffix(self.around[1]), [])
        text += terminator
        calls, rest, position = [], "", 0
        for start, end, found in self._find_calls(text, terminator):
            rest += text[position:start]
            calls += found
            position = end
        rest += text[position:]
        message = {"content": rest}
        with suppress(Exception):  # a field of the user's own may not parse, and the text is then as written
            message = self.tokenizer.parse_response(rest, self._rest, prefix="")
        for field in filter(None, map(self._rest.fields.get, FIELDS)):
            if field.name in message or (field.open_re and field.open_re.search(rest)):  # it may be empty
                reasoning = _joined(message.get(field.name))
        return Parsed(reasoning, _joined(message.get("content")).removesuffix(terminator).strip(), calls)

    def _split_reasoning(self, text: str, terminator: str) -> tuple[str | None, str]:
        if not (tags := self.tags):
            return None, text
        if text.lstrip().startswith(tags.opener):
            reasoning, _, answer = text.lstrip().removeprefix(tags.opener).partition(tags.closer)
            return reasoning.strip(), answer.lstrip()
        # A model may leave the opener out. Then a closer ends its reasoning, unless a call only quotes it.
        pattern = regex.compile(regex.escape(tags.closer))
        reader = self._calls and CallReader(self._calls, text + terminator, terminator)
        closer = reader.find_outside(pattern, 0) if reader else pattern.search(text)
        return (text[: closer.start()].strip(), text[closer.end() :].lstrip()) if closer else (None, text)

    def _find_calls(self, text: str, terminator: str) -> Iterator[tuple[int, int, list[Call]]]:
        """The start and end of each call that is not within reasoning, and what it reads as."""
        if not self._calls:
            return
        reader, position = CallReader(self._calls, text, terminator), 0
        ahead: dict[str, Match] = {field.name: field.open_re.search(text) for field in self._fields}
        while found := [field for field in self._fields if ahead[field.name]]:
            field = min(found, key=lambda field: (ahead[field.name].start(), -ahead[field.name].end()))
            opener = ahead[field.name]
            if field.name == CALLS:
                end, calls = reader.read(opener)
                yield opener.start(), end, calls
            elif not field.close_re:
                return
            elif opener[0].strip():
                end = closer.end() if (closer := field.close_re.search(text, opener.end())) else position
            elif closer := reader.find_outside(field.close_re, opener.end()):
                end = closer.end()
            else:  # the opener only looks ahead for a closer, and has seen one that a call quotes
                ahead[field.name] = None
                continue
            if end == position:
                return
            position = end
            for other in found:
                if ahead[other.name].start() < position:
                    ahead[other.name] = other.open_re.search(text, position)


def _joined(value: Any) -> str:
    return "\n".join(map(str, value)).strip() if isinstance(value, list) else str(value or "").strip()
