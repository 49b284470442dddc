"""How a chat template takes and writes a reply, learnt once by rendering short made-up dialogues."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from padless.batch import Messages, ToolCall
from padless.data.chat import Chat
from padless.data.markers import any_of
from padless.data.messages import with_arguments_as
from padless.data.parser import Parsed, Parser
from padless.data.reasoning import FIELDS, tags_of
from padless.data.response_templates import BUILT_IN, ResponseTemplate, read_response_template
from padless.data.targets import PLACE, Targets, Turn
from padless.errors import UserError, first_line

# Words that stand for a reply's parts, to find where the template puts them.
REASONING, TEXT, ARGUMENT, _RESULT = (
    f"{PLACE}x{part}" for part in ("reasoning", "text", "argument", "result")
)
_QUESTION = {"role": "user", "content": "Padless asks"}
_CALL = ToolCall("call00000", "padless_looks", {"count": 2, "text": ARGUMENT})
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
_ANSWERED = {"role": "tool", "name": _CALL.name, "tool_call_id": _CALL.id, "content": _RESULT}
_WITH_TOOLS = (
    "env=tools needs one that has them: set data.chat_template=chatml_tools for a ChatML model such as "
    "SmolLM2, or name a Jinja file."
)


class ReplyFormat:
    def __init__(self, chat: Chat, has_tools: bool) -> None:
        self.chat = chat
        self.tags = tags_of(chat.template.source)
        self._tools = _TOOLS if has_tools else None
        self._terminator = any_of(chat.terminators)
        self._shown_roles = {"user", "assistant"}
        # Where a message holds reasoning. With none, it is between tags in the content.
        self.reasoning_field = next(
            (
                f
                for f in FIELDS
                if REASONING in self._try({"role": "assistant", "content": TEXT, f: REASONING})
            ),
            None if self.tags else FIELDS[0],
        )
        self._arguments_as: type = dict
        self._first_prompt = self._render([_QUESTION], True)
        self.takes_many_calls = self.needs_call = False
        self._takes_all_parts = True
        if has_tools:
            self._try_tools()
        # What a model writes between its last word and the terminator, such as `"}</tool_call>`.
        self._closers = {TEXT: self._closer(TEXT, []), ARGUMENT: self._closer(ARGUMENT, [_CALL])}

    def message(self, reasoning: str | None, text: str, calls: list[ToolCall]) -> Turn:
        """A reply in a form that the template takes."""
        if reasoning and text and calls and not self._takes_all_parts:
            reasoning, text = f"{reasoning}\n{text}", ""
        message: Turn = {"role": "assistant", "content": text}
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
        return with_arguments_as(self._arguments_as, [message])[0]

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
            turns = [self.message(None, TEXT, []), _ANSWERED | {"role": role}]
            if _RESULT not in self._render([_QUESTION, *turns], True):
                raise self.chat.template.refusal(
                    f"leaves out an observation's {role} message", "Give the observation the role user."
                )
            self._shown_roles.add(role)

    def parser(self, tools: list[Any] | None, named: str | None) -> Parser:
        """By the response template that the user named, else by the most faithful one.

        Among those that read back equally much, the tokenizer's own comes before the built-in ones.
        """
        chat = self.chat
        if named is not None:
            template = read_response_template(named)
            try:
                parser = Parser(chat, template, tools, self._first_prompt)
            except (ValueError, TypeError) as error:
                raise UserError(f"env.response_template={named} is not valid: {first_line(error)}") from error
            if tools and not self._reads(template):
                written = self._written(None, "", [_CALL]).replace(ARGUMENT, "a")
                raise UserError(
                    f"env.response_template={named} cannot read a call as the chat template writes it: "
                    f"{written!r}. Name another, or leave it unset."
                )
            return parser
        own = getattr(chat.tokenizer, "response_template", None)
        # Without calls, only reasoning is left to read, and most templates have it between tags.
        built_in = BUILT_IN.values() if tools else [BUILT_IN["gpt_oss"], BUILT_IN["mistral"]]
        if readers := list(filter(self._reads, filter(None, [own, *built_in]))):
            best = max(readers, key=self._faithfulness) if tools and readers[1:] else readers[0]
            return Parser(chat, best, tools, self._first_prompt)
        if tools:
            raise chat.template.refusal(
                "writes tool calls in a form that no built-in response template reads",
                "Describe the form in a JSON file, and name it with env.response_template.",
            )
        parser = Parser(chat, None, None, self._first_prompt)
        with suppress(UserError):
            written = parser.begun(self._first_prompt) + self._written(None, TEXT, [])
            parser.around = (parser.parse(written, "").text.partition(TEXT)[0], self._closers[TEXT])
        return parser

    def _reads(self, template: ResponseTemplate) -> bool:
        """Whether a reply comes back as it was from the text that the chat template makes of it."""
        with suppress(ValueError, TypeError, UserError):
            parser = Parser(self.chat, template, self._tools, self._first_prompt)
            if self._tools:
                return self._reads_calls(parser, "", [_CALL])
            return (
                self._read_back(parser, REASONING, TEXT, []) == (REASONING, TEXT, []) and parser.tags is None
            )
        return False

    def _faithfulness(self, template: ResponseTemplate) -> int:
        """How many awkward replies it reads back, among them arguments that quote each tag of a call."""
        parser = Parser(self.chat, template, self._tools, self._first_prompt)
        tags = set(re.findall(r"<[^<>]+>", self._written(None, "", [_CALL])))
        texts = [*_AWKWARD_ARGUMENTS, *(f"a{tag}b" for tag in tags - self.chat.terminators)]
        calls = [replace(_CALL, arguments=_CALL.arguments | {"text": text}) for text in texts]
        replies = [(_AWKWARD_ANSWER, []), *(("", [call]) for call in calls)]
        return sum(self._reads_calls(parser, *reply) for reply in replies)

    def _reads_calls(self, parser: Parser, text: str, calls: list[ToolCall]) -> bool:
        with suppress(UserError):
            found = self._read_back(parser, None, text, calls).calls
            return [(call.name, call.arguments) for call in found] == [(c.name, c.arguments) for c in calls]
        return False

    def _read_back(self, parser: Parser, reasoning: str | None, text: str, calls: list[ToolCall]) -> Parsed:
        written = self._written(reasoning, text, calls)
        terminator = next(filter(written.endswith, self.chat.terminators))
        return parser.parse(parser.begun(self._first_prompt) + written.removesuffix(terminator), terminator)

    def _written(self, reasoning: str | None, text: str, calls: list[ToolCall]) -> str:
        turn = self.message(reasoning, text, calls)
        return Targets(self.chat).of(turn, [_QUESTION], self._first_prompt, self._render, bool(calls))

    def _try_tools(self) -> None:
        refusal = self.chat.template.refusal
        if _CALL.name not in self._first_prompt:
            raise refusal("leaves out the tools", _WITH_TOOLS)
        if ARGUMENT not in self._try(self.message(None, "", [_CALL])):
            self._arguments_as = str
        answered = self._try(self.message(None, "", [_CALL]), _ANSWERED, generate=True)
        if ARGUMENT not in answered or _RESULT not in answered:
            raise refusal("leaves out tool calls or their results", _WITH_TOOLS)
        self._shown_roles.add("tool")
        second = ToolCall("call00001", _CALL.name, _CALL.arguments)
        self.takes_many_calls = self._try(self.message(None, "", [_CALL, second])).count(ARGUMENT) == 2
        self.needs_call = _RESULT not in self._try(self.message(None, TEXT, []), _ANSWERED, generate=True)
        self._takes_all_parts = bool(self._try(self.message(REASONING, TEXT, [_CALL])))

    def _closer(self, word: str, calls: list[ToolCall]) -> str:
        rest = self._try(self.message(None, "" if calls else TEXT, calls)).partition(word)[2]
        return self._terminator.split(rest)[0]

    def _render(self, turns: Messages, generate: bool) -> str:
        return self.chat.render(turns, self._tools, generate)

    def _try(self, *turns: Turn, generate: bool = False) -> str:
        """The turns after a question. Empty where the template does not take them."""
        with suppress(UserError):
            return self._render([_QUESTION, *turns], generate)
        return ""
