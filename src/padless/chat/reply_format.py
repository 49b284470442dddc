"""Reading what a model wrote as reasoning, text and tool calls. No text makes it raise."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import regex

from padless.batch import Messages, ToolCall
from padless.chat.dialogue import REASONING_FIELDS, SENTINEL, Message, find_reasoning_tags
from padless.chat.loss_mask import TargetExtractor
from padless.chat.messages import convert_arguments
from padless.chat.response_templates import (
    BUILT_IN_TEMPLATES,
    CALLS_FIELD,
    ResponseTemplate,
    read_response_template,
)
from padless.chat.special_tokens import compile_any
from padless.chat.tokenizer import ChatTokenizer
from padless.chat.tool_calls import Match, ParsedCall, ToolCallFormat, ToolCallReader
from padless.errors import UserError, first_line

# A prompt's last characters, which hold all that it has written of the reply.
_PROMPT_TAIL_CHARACTERS = 200


class ParsedReply(NamedTuple):
    reasoning: str | None  # empty for an empty block, None for no block
    text: str
    calls: list[ParsedCall]


class ReplyParser:
    """Without `tools`, what looks like a call stays text. Raises ValueError for a faulty `template`.

    `first_prompt` is any question, rendered for generation.
    """

    def __init__(
        self,
        chat: ChatTokenizer,
        template: ResponseTemplate | None,
        tools: list[Any] | None,
        first_prompt: str,
    ) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self.tokenizer = chat.tokenizer
        self.tags = find_reasoning_tags(chat.template.source)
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
        if tools and CALLS_FIELD in whole.fields:
            self._calls = ToolCallFormat(chat.tokenizer, template, tools)
        others = {
            key: field | {"optional": True} for key, field in template["fields"].items() if key != CALLS_FIELD
        }
        self._rest = load_response_template(template | {"fields": others or {"content": {}}})
        if others.keys() & set(REASONING_FIELDS):
            self.tags = None

    def begun(self, prompt: str) -> str:
        """What a generation prompt has written of the reply, such as `<think>`.

        It is not all that follows the last `start_anchor`: after a tool's result, some chat templates write
        no new anchor, and the last one is before the call that has just been run.
        """
        end = prompt[-_PROMPT_TAIL_CHARACTERS:]
        if self.tags:
            opens = end.rstrip().endswith(self.tags.opener)
            return end[end.rindex(self.tags.opener) :] if opens else ""
        if self._prefill and prompt.endswith(self._prefill):
            return self._prefill
        openers = (match for field in self._fields for match in field.open_re.finditer(end))
        return next((end[m.start() :] for m in openers if m[0].strip() and not end[m.end() :].strip()), "")

    def parse(self, text: str, terminator: str) -> ParsedReply:
        reasoning, text = self._split_reasoning(text, terminator)
        if self._rest is None:
            return ParsedReply(reasoning, text.removeprefix(self.around[0]).removesuffix(self.around[1]), [])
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
        for field in filter(None, map(self._rest.fields.get, REASONING_FIELDS)):
            if field.name in message or (field.open_re and field.open_re.search(rest)):  # it may be empty
                reasoning = _join_text(message.get(field.name))
        return ParsedReply(
            reasoning, _join_text(message.get("content")).removesuffix(terminator).strip(), calls
        )

    def _split_reasoning(self, text: str, terminator: str) -> tuple[str | None, str]:
        if not (tags := self.tags):
            return None, text
        if text.lstrip().startswith(tags.opener):
            reasoning, _, answer = text.lstrip().removeprefix(tags.opener).partition(tags.closer)
            return reasoning.strip(), answer.lstrip()
        # A model may leave the opener out. Then a closer ends its reasoning, unless a call only quotes it.
        pattern = regex.compile(regex.escape(tags.closer))
        reader = self._calls and ToolCallReader(self._calls, text + terminator, terminator)
        closer = reader.find_outside(pattern, 0) if reader else pattern.search(text)
        return (text[: closer.start()].strip(), text[closer.end() :].lstrip()) if closer else (None, text)

    def _find_calls(self, text: str, terminator: str) -> Iterator[tuple[int, int, list[ParsedCall]]]:
        """The start and end of each call that is not within reasoning, and what it reads as."""
        if not self._calls:
            return
        reader, position = ToolCallReader(self._calls, text, terminator), 0
        ahead: dict[str, Match] = {field.name: field.open_re.search(text) for field in self._fields}
        while found := [field for field in self._fields if ahead[field.name]]:
            field = min(found, key=lambda field: (ahead[field.name].start(), -ahead[field.name].end()))
            opener = ahead[field.name]
            if field.name == CALLS_FIELD:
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


def _join_text(value: Any) -> str:
    return "\n".join(map(str, value)).strip() if isinstance(value, list) else str(value or "").strip()


# MERGED: How a chat template takes and writes a reply, learnt once by rendering short made-up dialogues.

# Words that stand for a reply's parts, to find where the template puts them.
PROBE_REASONING, PROBE_TEXT, PROBE_ARGUMENT, _PROBE_RESULT = (
    f"{SENTINEL}x{part}" for part in ("reasoning", "text", "argument", "result")
)
_QUESTION = {"role": "user", "content": "Padless asks"}
_CALL = ToolCall("call00000", "padless_looks", {"count": 2, "text": PROBE_ARGUMENT})
# Some response templates strip an argument, keep its escapes or end it early, or find a call in prose.
_AWKWARD_ARGUMENTS = (" a ", "a\nb", "a\\b", "it's", 'a "b"', "a(b), c(d)", "2")
_AWKWARD_ANSWER = "So, f(x)\ng(y)"
_PROPERTIES = {
    "count": {"type": "integer", "description": "How many"},
    "text": {"type": "string", "description": "What for"},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES)}
_TOOLS = [
    {"type": "function", "function": {"name": _CALL.name, "description": "Looks", "parameters": _PARAMETERS}}
]
_TOOL_MESSAGE = {"role": "tool", "name": _CALL.name, "tool_call_id": _CALL.id, "content": _PROBE_RESULT}
_USE_TOOL_TEMPLATE = (
    "env=tools needs one that has them: set data.chat_template=chatml_tools for a ChatML model such as "
    "SmolLM2, or name a Jinja file."
)


class ReplyFormat:
    def __init__(self, chat: ChatTokenizer, has_tools: bool) -> None:
        self.chat = chat
        self.tags = find_reasoning_tags(chat.template.source)
        self._tools = _TOOLS if has_tools else None
        self._terminator = compile_any(chat.terminators)
        self._shown_roles = {"user", "assistant"}
        # Where a message holds reasoning. With none, it is between tags in the content.
        self.reasoning_field = next(
            (
                f
                for f in REASONING_FIELDS
                if PROBE_REASONING
                in self._try({"role": "assistant", "content": PROBE_TEXT, f: PROBE_REASONING})
            ),
            None if self.tags else REASONING_FIELDS[0],
        )
        self._arguments_as: type = dict
        self._first_prompt = self._render([_QUESTION], True)
        self.takes_many_calls = self.needs_call = False
        self._takes_all_parts = True
        if has_tools:
            self._try_tools()
        # What a model writes between its last word and the terminator, such as `"}</tool_call>`.
        self._closers = {
            PROBE_TEXT: self._closer(PROBE_TEXT, []),
            PROBE_ARGUMENT: self._closer(PROBE_ARGUMENT, [_CALL]),
        }

    def message(self, reasoning: str | None, text: str, calls: list[ToolCall]) -> Message:
        """A reply in a form that the template takes."""
        if reasoning and text and calls and not self._takes_all_parts:
            reasoning, text = f"{reasoning}\n{text}", ""
        message: Message = {"role": "assistant", "content": text}
        if reasoning is not None and self.reasoning_field:
            message[self.reasoning_field] = reasoning
        elif reasoning is not None and self.tags:
            message["content"] = self.tags.around(reasoning) + text
        if not calls:
            return message
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in calls
        ]
        return convert_arguments(self._arguments_as, [message])[0]

    def after_reply(self, rendered: str) -> str | None:
        """What follows a reply of TEXT and ARGUMENT, from its terminator on. None if it is left out."""
        start, word = max((rendered.rfind(word), word) for word in self._closers)
        if start < 0:
            return None
        rest, closer = rendered[start + len(word) :], self._closers[word]
        if rest.startswith(closer):
            return rest[len(closer) :]
        return rest[end.start() :] if (end := self._terminator.search(rest)) else None

    def check_role(self, role: str) -> None:
        """An observation may be in any role, and some templates skip a late system message."""
        if role not in self._shown_roles:
            turns = [self.message(None, PROBE_TEXT, []), _TOOL_MESSAGE | {"role": role}]
            if _PROBE_RESULT not in self._render([_QUESTION, *turns], True):
                raise self.chat.template.refusal(
                    f"leaves out an observation's {role} message", "Give the observation the role user."
                )
            self._shown_roles.add(role)

    def parser(self, tools: list[Any] | None, named: str | None) -> ReplyParser:
        """By the response template that the user named, else by the most faithful one.

        Among those that read back equally much, the tokenizer's own comes before the built-in ones.
        """
        chat = self.chat
        if named is not None:
            template = read_response_template(named)
            try:
                parser = ReplyParser(chat, template, tools, self._first_prompt)
            except (ValueError, TypeError) as error:
                raise UserError(f"env.response_template={named} is not valid: {first_line(error)}") from error
            if tools and not self._reads(template):
                written = self._written(None, "", [_CALL]).replace(PROBE_ARGUMENT, "a")
                raise UserError(
                    f"env.response_template={named} cannot read a call as the chat template writes it: "
                    f"{written!r}. Name another, or leave it unset."
                )
            return parser
        own = getattr(chat.tokenizer, "response_template", None)
        # Without calls, only reasoning is left to read, and most templates have it between tags.
        built_in = (
            BUILT_IN_TEMPLATES.values()
            if tools
            else [BUILT_IN_TEMPLATES["gpt_oss"], BUILT_IN_TEMPLATES["mistral"]]
        )
        if readers := list(filter(self._reads, filter(None, [own, *built_in]))):
            best = max(readers, key=self._faithfulness) if tools and readers[1:] else readers[0]
            return ReplyParser(chat, best, tools, self._first_prompt)
        if tools:
            raise chat.template.refusal(
                "writes tool calls in a form that no built-in response template reads",
                "Describe the form in a JSON file, and name it with env.response_template.",
            )
        parser = ReplyParser(chat, None, None, self._first_prompt)
        with suppress(UserError):
            written = parser.begun(self._first_prompt) + self._written(None, PROBE_TEXT, [])
            parser.around = (
                parser.parse(written, "").text.partition(PROBE_TEXT)[0],
                self._closers[PROBE_TEXT],
            )
        return parser

    def _reads(self, template: ResponseTemplate) -> bool:
        """Whether a reply comes back as it was from the text that the chat template makes of it."""
        with suppress(ValueError, TypeError, UserError):
            parser = ReplyParser(self.chat, template, self._tools, self._first_prompt)
            if self._tools:
                return self._reads_calls(parser, "", [_CALL])
            return (
                self._read_back(parser, PROBE_REASONING, PROBE_TEXT, []) == (PROBE_REASONING, PROBE_TEXT, [])
                and parser.tags is None
            )
        return False

    def _faithfulness(self, template: ResponseTemplate) -> int:
        """How many awkward replies it reads back, among them arguments that quote each tag of a call."""
        parser = ReplyParser(self.chat, template, self._tools, self._first_prompt)
        tags = set(re.findall(r"<[^<>]+>", self._written(None, "", [_CALL])))
        texts = [*_AWKWARD_ARGUMENTS, *(f"a{tag}b" for tag in tags - self.chat.terminators)]
        calls = [replace(_CALL, arguments=_CALL.arguments | {"text": text}) for text in texts]
        replies = [(_AWKWARD_ANSWER, []), *(("", [call]) for call in calls)]
        return sum(self._reads_calls(parser, *reply) for reply in replies)

    def _reads_calls(self, parser: ReplyParser, text: str, calls: list[ToolCall]) -> bool:
        with suppress(UserError):
            found = self._read_back(parser, None, text, calls).calls
            return [(call.name, call.arguments) for call in found] == [(c.name, c.arguments) for c in calls]
        return False

    def _read_back(
        self, parser: ReplyParser, reasoning: str | None, text: str, calls: list[ToolCall]
    ) -> ParsedReply:
        written = self._written(reasoning, text, calls)
        terminator = next(filter(written.endswith, self.chat.terminators))
        return parser.parse(parser.begun(self._first_prompt) + written.removesuffix(terminator), terminator)

    def _written(self, reasoning: str | None, text: str, calls: list[ToolCall]) -> str:
        turn = self.message(reasoning, text, calls)
        return TargetExtractor(self.chat).of(turn, [_QUESTION], self._first_prompt, self._render, bool(calls))

    def _try_tools(self) -> None:
        refusal = self.chat.template.refusal
        if _CALL.name not in self._first_prompt:
            raise refusal("leaves out the tools", _USE_TOOL_TEMPLATE)
        if PROBE_ARGUMENT not in self._try(self.message(None, "", [_CALL])):
            self._arguments_as = str
        answered = self._try(self.message(None, "", [_CALL]), _TOOL_MESSAGE, generate=True)
        if PROBE_ARGUMENT not in answered or _PROBE_RESULT not in answered:
            raise refusal("leaves out tool calls or their results", _USE_TOOL_TEMPLATE)
        self._shown_roles.add("tool")
        second = ToolCall("call00001", _CALL.name, _CALL.arguments)
        self.takes_many_calls = self._try(self.message(None, "", [_CALL, second])).count(PROBE_ARGUMENT) == 2
        self.needs_call = _PROBE_RESULT not in self._try(
            self.message(None, PROBE_TEXT, []), _TOOL_MESSAGE, generate=True
        )
        self._takes_all_parts = bool(self._try(self.message(PROBE_REASONING, PROBE_TEXT, [_CALL])))

    def _closer(self, word: str, calls: list[ToolCall]) -> str:
        rest = self._try(self.message(None, "" if calls else PROBE_TEXT, calls)).partition(word)[2]
        return self._terminator.split(rest)[0]

    def _render(self, turns: Messages, generate: bool) -> str:
        return self.chat.render(turns, self._tools, generate)

    def _try(self, *turns: Message, generate: bool = False) -> str:
        """The turns after a question. Empty where the template does not take them."""
        with suppress(UserError):
            return self._render([_QUESTION, *turns], generate)
        return ""
