"""Parse a sampled reply into reasoning, text and tool calls, and build the chat message for it."""

import copy
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import regex

from padless.batch import Messages, ToolCall
from padless.chat.loss_mask import TargetExtractor
from padless.chat.messages import REASONING_FIELDS, SENTINEL, Message, convert_arguments
from padless.chat.response_templates import (
    BUILT_IN_TEMPLATES,
    CALLS_FIELD,
    ResponseTemplate,
    read_response_template,
)
from padless.chat.tokenizer import PROBE_QUESTION, ChatTokenizer
from padless.chat.tool_calls import Match, ParsedCall, ToolCallFormat, ToolCallReader
from padless.errors import UserError, first_line
from padless.images.identity import MARKER_START, marked_keys, marker, without_markers

_PROMPT_TAIL_CHARACTERS = 200  # enough to hold any start of the reply that a generation prompt writes

# Unique marker strings for a dummy reply, to find where the chat template puts each part of it.
PROBE_REASONING = f"{SENTINEL}xreasoning"
PROBE_TEXT = f"{SENTINEL}xtext"
PROBE_ARGUMENT = f"{SENTINEL}xargument"
_PROBE_RESULT = f"{SENTINEL}xresult"
_CALL = ToolCall("call00000", "padless_looks", {"count": 2, "text": PROBE_ARGUMENT})
_PROPERTIES = {
    "count": {"type": "integer", "description": "How many"},
    "text": {"type": "string", "description": "What for"},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES)}
PROBE_TOOLS = [
    {"type": "function", "function": {"name": _CALL.name, "description": "Looks", "parameters": _PARAMETERS}}
]
_TOOL_MESSAGE = {"role": "tool", "name": _CALL.name, "tool_call_id": _CALL.id, "content": _PROBE_RESULT}
# Test inputs for choosing a response template. A poorly fitting one strips spaces from such an argument,
# leaves it escaped or ends it early, or mistakes the prose answer for a tool call.
_AWKWARD_ARGUMENTS = (" a ", "a\nb", "a\\b", "it's", 'a "b"', "a(b), c(d)", "2")
_AWKWARD_ANSWER = "So, f(x)\ng(y)"
_USE_TOOL_TEMPLATE = (
    "Use a template that supports tools: set data.chat_template=chatml_tools for a ChatML model "
    "such as SmolLM2, or give the path of a Jinja file."
)


class ParsedReply(NamedTuple):
    """The reasoning, text and tool calls of a sampled reply."""

    reasoning: str | None  # "" for an empty reasoning block, None for no block
    text: str
    calls: list[ParsedCall]


class ReplyParser:
    """Splits generated text into reasoning, answer and tool calls, using a transformers response template.

    Parsing never raises: a malformed tool call is returned with an error message. Without `tools`, text that
    looks like a call stays text. `probe_prompt` is any dummy question, rendered with the generation prompt.
    The constructor raises ValueError if the response template is invalid.
    """

    def __init__(
        self,
        chat: ChatTokenizer,
        template: ResponseTemplate | None,
        tools: list[Any] | None,
        probe_prompt: str,
    ) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self.tokenizer = chat.tokenizer
        self.tags = chat.reasoning_tags  # None if the response template reads the reasoning itself
        self.answer_wrapper = ("", "")  # what the chat template writes around an answer, as <|END_RESPONSE|>
        self._template, self._call_format = template, None
        self._text_template = None  # the response template without its tool calls
        self._prefill = ""
        self._delimited_fields: list[Any] = []  # the response template's fields that have an opening tag
        if template is None:
            return
        loaded = load_response_template(template)
        self._delimited_fields = [field for field in loaded.fields.values() if field.open_re]
        if loaded.start_anchor_re.search(probe_prompt):
            prefill = loaded.truncate_past_last_anchor(probe_prompt)
            # If the prompt also closes the block, as with `<think></think>`, the reply does not start inside
            # it.
            if not any(field.close_re and field.close_re.search(prefill) for field in self._delimited_fields):
                self._prefill = prefill
        if tools and CALLS_FIELD in loaded.fields:
            self._call_format = ToolCallFormat(chat.tokenizer, template, tools)
        text_fields = {
            key: field | {"optional": True} for key, field in template["fields"].items() if key != CALLS_FIELD
        }
        self._text_template = load_response_template(template | {"fields": text_fields or {"content": {}}})
        if text_fields.keys() & set(REASONING_FIELDS):
            self.tags = None

    def with_tools(self, tools: list[Any]) -> "ReplyParser":
        """Return a copy of this parser of tool calls that reads arguments by the schemas of other tools."""
        assert self._template
        parser = copy.copy(self)
        parser._call_format = ToolCallFormat(self.tokenizer, self._template, tools)
        return parser

    def find_prefill(self, prompt: str) -> str:
        """Return the opening tag, such as `<think>`, with which the prompt has begun the reply, or "".

        Taking the text after the last assistant header (the response template's `start_anchor`) would be
        wrong: some chat templates write no new header after a tool result.
        """
        tail = prompt[-_PROMPT_TAIL_CHARACTERS:]
        if self.tags:
            opens_reasoning = tail.rstrip().endswith(self.tags.opener)
            return tail[tail.rindex(self.tags.opener) :] if opens_reasoning else ""
        if self._prefill and prompt.endswith(self._prefill):
            return self._prefill
        for field in self._delimited_fields:
            for opener in field.open_re.finditer(tail):
                if opener[0].strip() and not tail[opener.end() :].strip():
                    return tail[opener.start() :]
        return ""

    def parse(self, text: str, terminator: str) -> ParsedReply:
        """Split a reply into reasoning, answer and tool calls.

        `terminator` is the stop token that followed `text`, or "" if generation was cut off.
        """
        reasoning, text = self._split_reasoning(text, terminator)
        if self._text_template is None:
            before, after = self.answer_wrapper
            return ParsedReply(reasoning, text.removeprefix(before).removesuffix(after), [])
        text += terminator
        calls, rest, position = [], "", 0
        for start, end, found in self._find_calls(text, terminator):
            rest += text[position:start]
            calls += found
            position = end
        rest += text[position:]
        message = {"content": rest}
        with suppress(Exception):  # if a field of a user's template does not parse, the text stays as it is
            message = self.tokenizer.parse_response(rest, self._text_template, prefix="")
        for field in filter(None, map(self._text_template.fields.get, REASONING_FIELDS)):
            # `parse_response` omits an empty reasoning block, which must still give "" and not None.
            if field.name in message or (field.open_re and field.open_re.search(rest)):
                reasoning = _join_text(message.get(field.name))
        content = _join_text(message.get("content")).removesuffix(terminator).strip()
        return ParsedReply(reasoning, content, calls)

    def _split_reasoning(self, text: str, terminator: str) -> tuple[str | None, str]:
        tags = self.tags
        if not tags:
            return None, text
        if text.lstrip().startswith(tags.opener):
            reasoning, _, answer = text.lstrip().removeprefix(tags.opener).partition(tags.closer)
            return reasoning.strip(), answer.lstrip()
        # A model may omit `<think>`. Its reasoning then ends at the first `</think>` outside a tool call.
        pattern = regex.compile(regex.escape(tags.closer))
        if self._call_format:
            closer = ToolCallReader(self._call_format, text + terminator, terminator).find_outside(pattern, 0)
        else:
            closer = pattern.search(text)
        return (text[: closer.start()].strip(), text[closer.end() :].lstrip()) if closer else (None, text)

    def _find_calls(self, text: str, terminator: str) -> Iterator[tuple[int, int, list[ParsedCall]]]:
        """Yield (start, end, parsed calls) for each tool-call block in `text` that is outside reasoning."""
        if not self._call_format:
            return
        reader, position = ToolCallReader(self._call_format, text, terminator), 0
        fields = self._delimited_fields
        openers: dict[str, Match] = {field.name: field.open_re.search(text) for field in fields}
        while remaining := [field for field in fields if openers[field.name]]:
            # Take the field that opens first. Of two that open at the same position, the longer tag wins.
            field = min(remaining, key=lambda f: (openers[f.name].start(), -openers[f.name].end()))
            opener = openers[field.name]
            if field.name == CALLS_FIELD:
                end, calls = reader.read(opener)
                yield opener.start(), end, calls
            elif not field.close_re:
                return
            elif opener[0].strip():
                closer = field.close_re.search(text, opener.end())
                end = closer.end() if closer else position
            elif closer := reader.find_outside(field.close_re, opener.end()):
                end = closer.end()
            else:  # the opener is only a lookahead for a closer, and has seen one that a call quotes
                openers[field.name] = None
                continue
            if end == position:
                return
            position = end
            for other in remaining:
                if openers[other.name].start() < position:
                    openers[other.name] = other.open_re.search(text, position)


def _join_text(value: Any) -> str:
    return "\n".join(map(str, value)).strip() if isinstance(value, list) else str(value or "").strip()


class ReplyFormat:
    """How a chat template formats an assistant message, detected by rendering dummy dialogues with it.

    Attributes:
        reasoning_field: the message field for reasoning, or None if that goes between tags in the content.
        allows_parallel_calls: whether one message may have several tool calls.
        result_needs_call: whether the template shows a tool result only after a message with a tool call.
    """

    def __init__(self, chat: ChatTokenizer, has_tools: bool) -> None:
        self.chat = chat
        self._tools = PROBE_TOOLS if has_tools else None
        self._checked_roles = {"user", "assistant"}
        self._roles_with_images = {"user"}
        self.reasoning_field = self._find_reasoning_field()
        self._arguments_type: type = dict
        self._probe_prompt = self._render([PROBE_QUESTION], True)
        self.allows_parallel_calls = self.result_needs_call = False
        self._allows_all_parts = True  # reasoning, text and calls in one message
        if has_tools:
            self._probe_tools()
        # What a model writes between its text or last argument and the stop token, such as `"}</tool_call>`.
        self._closers = {
            PROBE_TEXT: self._find_closer(PROBE_TEXT, self.build_message(None, PROBE_TEXT, [])),
            PROBE_ARGUMENT: self._find_closer(PROBE_ARGUMENT, self.build_message(None, "", [_CALL])),
        }

    def build_message(self, reasoning: str | None, text: str, calls: list[ToolCall]) -> Message:
        """Build an assistant message in the form that the chat template accepts."""
        if reasoning and text and calls and not self._allows_all_parts:
            reasoning, text = f"{reasoning}\n{text}", ""
        message: Message = {"role": "assistant", "content": text}
        if reasoning is not None and self.reasoning_field:
            message[self.reasoning_field] = reasoning
        elif reasoning is not None and self.chat.reasoning_tags:
            message["content"] = self.chat.reasoning_tags.wrap(reasoning) + text
        if not calls:
            return without_markers(message)  # a model can spell one
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in calls
        ]
        return without_markers(convert_arguments(self._arguments_type, [message])[0])

    def find_text_after_probe(self, rendered: str) -> str | None:
        """Return what follows a dummy reply in `rendered`, from the reply's end-of-turn token on.

        The dummy reply is found by a marker string: `PROBE_TEXT` as its text, or `PROBE_ARGUMENT` as its last
        tool call's argument. Return None if the chat template left the reply out.
        """
        start, word = max((rendered.rfind(word), word) for word in self._closers)
        if start < 0:
            return None
        rest, closer = rendered[start + len(word) :], self._closers[word]
        if rest.startswith(closer):
            return rest[len(closer) :]
        terminator = self.chat.terminator_pattern.search(rest)
        return rest[terminator.start() :] if terminator else None

    def check_message(self, message: Message) -> None:
        """Raise if the chat template silently drops this message after a reply, or the images in it.

        Some templates do that to a system message in the middle of a conversation, or to a tool's images.
        """
        role = message["role"]
        if role not in self._checked_roles:
            messages = [self.build_message(None, PROBE_TEXT, []), _TOOL_MESSAGE | {"role": role}]
            if _PROBE_RESULT not in self._render([PROBE_QUESTION, *messages], True):
                raise self.chat.template.error(
                    f"leaves out a {role} message that is not the conversation's first",
                    "Give that message the role user.",
                )
            self._checked_roles.add(role)
        if role not in self._roles_with_images and MARKER_START in message["content"]:
            image = marker(marked_keys(message["content"])[0])
            reply = self.build_message(None, PROBE_TEXT, [_CALL] if self._tools else [])
            if image not in self._try_render(reply, _TOOL_MESSAGE | {"role": role, "content": image}):
                raise self.chat.template.error(
                    f"cannot show an image in a {role} message",
                    "Put the image in a user message, or choose another template with data.chat_template.",
                )
            self._roles_with_images.add(role)

    def build_parser(self, tools: list[Any] | None, name: str | None, key: str) -> ReplyParser:
        """Build a reply parser from the response template `name`, or pick a template if `name` is None.

        To pick one, it renders dummy replies with the chat template, and takes the response template that
        parses the most of them correctly. On a tie, the tokenizer's own response template wins. `key` is the
        config key to cite in error messages.
        """
        if name is not None:
            return self._build_named_parser(tools, name, key)
        chat = self.chat
        if tools:
            built_in = list(BUILT_IN_TEMPLATES.values())
        else:  # only reasoning is left to parse, and other templates have it between known tags
            built_in = [BUILT_IN_TEMPLATES["gpt_oss"], BUILT_IN_TEMPLATES["mistral"]]
        candidates = [getattr(chat.tokenizer, "response_template", None), *built_in]
        if working := [template for template in candidates if template and self._round_trips(template)]:
            best = max(working, key=self._score_template) if tools and len(working) > 1 else working[0]
            return ReplyParser(chat, best, tools, self._probe_prompt)
        if tools:
            raise chat.template.error(
                "writes tool calls in a format that no built-in response template can parse",
                f"Write a transformers response template for it as a JSON file, and set {key} to that path.",
            )
        parser = ReplyParser(chat, None, None, self._probe_prompt)
        with suppress(UserError):
            text = parser.find_prefill(self._probe_prompt) + self._render_target(None, PROBE_TEXT, [])
            before_answer = parser.parse(text, "").text.partition(PROBE_TEXT)[0]
            parser.answer_wrapper = (before_answer, self._closers[PROBE_TEXT])
        return parser

    def _build_named_parser(self, tools: list[Any] | None, name: str, key: str) -> ReplyParser:
        template = read_response_template(name, key)
        try:
            parser = ReplyParser(self.chat, template, tools, self._probe_prompt)
        except (ValueError, TypeError) as error:
            raise UserError(f"{key}={name} is not valid: {first_line(error)}") from error
        if tools and not self._round_trips(template):
            example = self._render_target(None, "", [_CALL]).replace(PROBE_ARGUMENT, "a")
            raise UserError(
                f"{key}={name} cannot read a tool call as the chat template writes it: "
                f"{example!r}. Choose another response template, or leave {key} unset."
            )
        return parser

    def _round_trips(self, template: ResponseTemplate) -> bool:
        """Return whether this response template parses a dummy reply as the chat template writes it."""
        with suppress(ValueError, TypeError, UserError):
            parser = ReplyParser(self.chat, template, self._tools, self._probe_prompt)
            if self._tools:
                return self._calls_round_trip(parser, "", [_CALL])
            parsed = self._render_and_parse(parser, PROBE_REASONING, PROBE_TEXT, [])
            return parsed == (PROBE_REASONING, PROBE_TEXT, []) and parser.tags is None
        return False

    def _score_template(self, template: ResponseTemplate) -> int:
        """Count how many tricky dummy replies the response template parses correctly.

        An example is a tool call whose argument contains `</tool_call>`.
        """
        parser = ReplyParser(self.chat, template, self._tools, self._probe_prompt)
        tags = set(re.findall(r"<[^<>]+>", self._render_target(None, "", [_CALL])))
        texts = [*_AWKWARD_ARGUMENTS, *(f"a{tag}b" for tag in tags - self.chat.terminators)]
        calls = [replace(_CALL, arguments=_CALL.arguments | {"text": text}) for text in texts]
        replies = [(_AWKWARD_ANSWER, []), *(("", [call]) for call in calls)]
        return sum(self._calls_round_trip(parser, *reply) for reply in replies)

    def _calls_round_trip(self, parser: ReplyParser, text: str, calls: list[ToolCall]) -> bool:
        with suppress(UserError):
            parsed = self._render_and_parse(parser, None, text, calls).calls
            return [(call.name, call.arguments) for call in parsed] == [(c.name, c.arguments) for c in calls]
        return False

    def _render_and_parse(
        self, parser: ReplyParser, reasoning: str | None, text: str, calls: list[ToolCall]
    ) -> ParsedReply:
        target = self._render_target(reasoning, text, calls)
        terminator = next(filter(target.endswith, self.chat.terminators))
        prefill = parser.find_prefill(self._probe_prompt)
        return parser.parse(prefill + target.removesuffix(terminator), terminator)

    def _render_target(self, reasoning: str | None, text: str, calls: list[ToolCall]) -> str:
        """Return the text that a model would generate to give this reply to a dummy user question."""
        reply = self.build_message(reasoning, text, calls)
        extractor = TargetExtractor(self.chat)
        return extractor.extract(reply, [PROBE_QUESTION], self._probe_prompt, self._render, bool(calls))

    def _find_reasoning_field(self) -> str | None:
        for field in REASONING_FIELDS:
            reply = {"role": "assistant", "content": PROBE_TEXT, field: PROBE_REASONING}
            if PROBE_REASONING in self._try_render(reply):
                return field
        return None if self.chat.reasoning_tags else REASONING_FIELDS[0]

    def _probe_tools(self) -> None:
        """Render dummy tool calls to check that the chat template shows tools, calls and results.

        Also record whether the template needs arguments as JSON text, and whether it allows parallel calls.
        """
        error, build = self.chat.template.error, self.build_message
        if _CALL.name not in self._probe_prompt:
            raise error("leaves out the tools", _USE_TOOL_TEMPLATE)
        if PROBE_ARGUMENT not in self._try_render(build(None, "", [_CALL])):
            self._arguments_type = str
        with_result = self._try_render(build(None, "", [_CALL]), _TOOL_MESSAGE, generate=True)
        if PROBE_ARGUMENT not in with_result or _PROBE_RESULT not in with_result:
            raise error("leaves out tool calls or their results", _USE_TOOL_TEMPLATE)
        self._checked_roles.add("tool")
        two_calls = build(None, "", [_CALL, replace(_CALL, id="call00001")])
        self.allows_parallel_calls = self._try_render(two_calls).count(PROBE_ARGUMENT) == 2
        without_call = self._try_render(build(None, PROBE_TEXT, []), _TOOL_MESSAGE, generate=True)
        self.result_needs_call = _PROBE_RESULT not in without_call
        self._allows_all_parts = bool(self._try_render(build(PROBE_REASONING, PROBE_TEXT, [_CALL])))

    def _find_closer(self, last_word: str, reply: Message) -> str:
        rest = self._try_render(reply).partition(last_word)[2]
        return self.chat.terminator_pattern.split(rest)[0]

    def _render(self, messages: Messages, generate: bool) -> str:
        return self.chat.render(messages, self._tools, generate)

    def _try_render(self, *messages: Message, generate: bool = False) -> str:
        """Render a dummy user question and then `messages`, or return "" if the chat template raises."""
        return self.chat.template.try_render(PROBE_QUESTION, *messages, tools=self._tools, generate=generate)
