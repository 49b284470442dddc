"""Reading what a model wrote as reasoning, text and tool calls. No text makes it raise.

`parse_response` fails whole on one bad call, and takes an unclosed one as closed. So each call is cut out
by the response template's own delimiters, and parsed alone.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import regex

from padless.data.chat import Chat
from padless.data.reasoning import FIELDS, tags_of
from padless.data.response_templates import ResponseTemplate

CALLS = "tool_calls"
MAX_DEPTH = 32  # of a call's arguments
UNCLOSED = "The tool call is not closed."
MALFORMED = "The tool call is malformed."
NOT_JSON = "The tool call is not valid JSON."
ONE_CALL = "Make one tool call at a time."
# A prompt's last characters, which hold all that it has written of the reply.
_PROMPT_END = 200


class Call(NamedTuple):
    written: str
    name: str = ""
    arguments: dict[str, Any] | None = None
    error: str | None = None


class Parsed(NamedTuple):
    reasoning: str | None  # empty for an empty block, None for no block
    text: str
    calls: list[Call]


class Parser:
    """Without `tools`, what looks like a call stays text. Raises ValueError for a faulty `template`."""

    def __init__(self, chat: Chat, template: ResponseTemplate | None, tools: list[Any] | None) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self.tokenizer = chat.tokenizer
        self.tools = tools
        self.tags = tags_of(chat.template.source)
        self.around = ("", "")  # what the chat template writes around an answer, such as <|END_RESPONSE|>
        self._whole = self._calls = self._rest = None
        if template is None:
            return
        self._whole = load_response_template(template)
        if tools and CALLS in self._whole.fields:
            self._calls = load_response_template(
                template | {"defaults": {}, "fields": {CALLS: template["fields"][CALLS]}}
            )
        others = {
            key: field | {"optional": True} for key, field in template["fields"].items() if key != CALLS
        }
        self._rest = load_response_template(template | {"fields": others or {"content": {}}})
        if others.keys() & set(FIELDS):
            self.tags = None

    def begun(self, prompt: str) -> str:
        """What a generation prompt has written of the reply, such as `<think>`."""
        end = prompt[-_PROMPT_END:]
        if self.tags:
            opens = end.rstrip().endswith(self.tags.opener)
            return end[end.rindex(self.tags.opener) :] if opens else ""
        if self._whole and self._whole.start_anchor_re.search(end):
            return self._whole.truncate_past_last_anchor(end)
        return ""

    def parse(self, text: str, terminator: str) -> Parsed:
        reasoning, text = self._split_reasoning(text)
        if self._rest is None:
            return Parsed(reasoning, text.removeprefix(self.around[0]).removesuffix(self.around[1]), [])
        text += terminator
        calls, rest, position = [], "", 0
        for start, end, body in self._regions(text, terminator) if self._calls else ():
            rest += text[position:start]
            calls += self._read_calls(text[start:end], body, terminator)
            position = end
        rest += text[position:]
        message = {"content": rest}
        with suppress(Exception):  # a field of the user's own may not parse, and the text is then as written
            message = self.tokenizer.parse_response(rest, self._rest, prefix="")
        for field in filter(None, map(self._rest.fields.get, FIELDS)):
            if field.name in message or (field.open_re and field.open_re.search(rest)):  # it may be empty
                reasoning = _joined(message.get(field.name))
        return Parsed(reasoning, _joined(message.get("content")).removesuffix(terminator).strip(), calls)

    def _split_reasoning(self, text: str) -> tuple[str | None, str]:
        if not (tags := self.tags) or not (tags.closer in text or text.lstrip().startswith(tags.opener)):
            return None, text
        reasoning, _, answer = text.partition(tags.closer)
        return reasoning.lstrip().removeprefix(tags.opener).strip(), answer.lstrip()

    def _regions(self, text: str, terminator: str) -> Iterator[tuple[int, int, str | None]]:
        """Each call's start, end and body, which is None if it is never closed. None is within reasoning."""
        assert self._whole
        fields = [field for field in self._whole.fields.values() if field.open_re]
        ahead = {field.name: field.open_re.search(text) for field in fields}
        position = 0
        while found := [field for field in fields if ahead[field.name]]:
            field = min(found, key=lambda field: (ahead[field.name].start(), -ahead[field.name].end()))
            opener = ahead[field.name]
            closer = field.close_re and field.close_re.search(text, opener.end())
            if field.name == CALLS and closer:
                yield opener.start(), closer.end(), text[opener.end() : closer.start()]
            elif field.name == CALLS:
                end = max(opener.end(), len(text) - len(terminator))
                yield opener.start(), end, None if field.close_re else text[opener.end() : end]
            if not closer or closer.end() == position:
                return
            position = closer.end()
            for other in found:
                if ahead[other.name].start() < position:
                    ahead[other.name] = other.open_re.search(text, position)

    def _read_calls(self, region: str, body: str | None, terminator: str) -> list[Call]:
        assert self._calls
        written, field = region.removesuffix(terminator), self._calls.fields[CALLS]
        opener = field.open_re.match(region)
        name = (opener and opener.groupdict().get("name")) or ""
        if body is None:
            return [Call(written, name, error=UNCLOSED)]
        try:
            # The XML parser skips what it cannot read, which would lose an argument without a word.
            tag = field.content == "xml-inline" and field.content_args["tag_pattern"]
            if tag and regex.sub(tag, "", body, flags=regex.DOTALL).strip():
                raise ValueError
            found = self.tokenizer.parse_response(region, self._calls, prefix="", tools=self.tools)[CALLS]
            first, *others = [_checked(call) for call in _flat(found)]
        except Exception as error:  # each of the content parsers has its own
            return [Call(written, name, error=_reason(error.__cause__, bool(field.close_re)))]
        return [Call(written, *first), *(Call("", *other) for other in others)]


def _reason(cause: BaseException | None, has_closer: bool) -> str:
    if not isinstance(cause, json.JSONDecodeError):
        return MALFORMED
    # A call without a closer runs to the reply's end, so a second one is within it.
    return (
        ONE_CALL
        if not has_closer and cause.msg == "Extra data" and "{" in cause.doc[cause.pos :]
        else NOT_JSON
    )


def _joined(value: Any) -> str:
    return "\n".join(map(str, value)).strip() if isinstance(value, list) else str(value or "").strip()


def _flat(value: Any) -> list[Any]:
    return [item for part in value for item in _flat(part)] if isinstance(value, list) else [value]


def _checked(call: Any) -> tuple[str, dict[str, Any]]:
    """The parser passes on any JSON, such as `[1]`."""
    function = call.get("function", call)
    name = function["name"]
    arguments = {} if function.keys() == {"name"} else function["arguments"]
    if not (isinstance(name, str) and name and isinstance(arguments, dict)) or _is_deep(arguments, MAX_DEPTH):
        raise ValueError
    json.dumps([name, arguments], allow_nan=False, ensure_ascii=False).encode()  # no NaN, no half a character
    return name, arguments


def _is_deep(value: Any, allowed: int) -> bool:
    if not isinstance(value, list | dict):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not allowed or any(_is_deep(item, allowed - 1) for item in items)
