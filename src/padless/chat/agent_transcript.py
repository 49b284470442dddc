"""Builds the prompt of each call that an agent makes, from the messages that the agent sends.

An agent sends its whole history with every call. Where that history holds a reply of the model, unedited and
after the same messages as when it was sampled, the prompt has the reply's sampled ids. The call then
continues the `Transcript` of that reply, so only the messages after the reply are tokenised.
"""

import hashlib
import json
import re
from bisect import bisect_left
from copy import copy
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from padless.batch import Messages, ToolCall
from padless.chat.messages import Message, convert_arguments
from padless.chat.transcript import EncodedPrompt, EpisodeStart, Transcript, TranscriptFactory, strip_stop
from padless.images.identity import without_markers

_MAX_CACHED_TOOL_SETS = 64
_DEVELOPER_ROLE = re.compile("[\"']developer[\"']")  # in quotes, since a template's prose may have the word


class AgentReply(NamedTuple):
    """A sampled reply, as the agent receives it."""

    reasoning: str | None
    content: str  # without any stop string, and with the text of any malformed tool call
    calls: list[ToolCall]
    reasoning_tokens: int
    malformed_calls: int


class AgentTranscript(Transcript):
    """One conversation of an agent. It never changes, since several calls may continue it at once."""

    def __init__(self, factory: TranscriptFactory, template_kwargs: dict[str, Any]) -> None:
        tools, kwargs = factory.encoder.escape_all([factory.tools, template_kwargs])
        super().__init__(factory, EpisodeStart([], [], tools, kwargs, EncodedPrompt(), "", ""))
        self._factory = factory

    def with_messages(self, messages: Messages) -> "AgentTranscript":
        """Return this conversation followed by messages that the agent wrote, in OpenAI's format."""
        longer = self._copy()
        for message in messages:
            longer._append_written(message)
        return longer

    def with_reply(
        self, ids: list[int], ended: bool, stop: tuple[str, ...], one_call: bool, call_id: str
    ) -> tuple["AgentTranscript", AgentReply]:
        """Return this conversation followed by a sampled reply, and the parsed reply.

        `stop` has the agent's own stop strings. With `one_call`, tool calls after the first are dropped.
        Their ids are derived from `call_id`.
        """
        parsed, terminator, stop_string = self._parse(ids, ended, [*self._stop_strings, *stop])
        calls = [
            ToolCall(
                digest(call_id, number)[:9], call.name, call.arguments or {}
            )  # Mistral wants nine letters
            for number, call in enumerate(parsed.calls)
            if not call.error
        ]
        content = "\n".join(filter(None, [parsed.text, *(call.text for call in parsed.calls if call.error)]))
        reply = AgentReply(
            parsed.reasoning,
            strip_stop(content, stop_string),
            calls[:1] if one_call or not self._format.allows_parallel_calls else calls,
            self._count_tokens_through(ids, parsed.reasoning) if parsed.reasoning else 0,
            len(parsed.calls) - len(calls),
        )
        longer = self._copy()
        if stop_string in stop or reply.calls != calls:
            # The agent has had the reply's end cut off, so later prompts must not show that end.
            longer._append_messages([self._format.build_message(reply.reasoning, reply.content, reply.calls)])
        else:
            longer._append_reply(ids, terminator, reply.reasoning, content, calls)
        return longer, reply

    def _copy(self) -> "AgentTranscript":
        other = copy(self)
        other.messages, other._history = list(self.messages), list(self._history)
        return other

    def _append_written(self, message: Message) -> None:
        role = message["role"]
        if role == "developer" and not _DEVELOPER_ROLE.search(self._chat.template.source):
            role = "system"
        # A call without tools may still have tool calls in its history.
        uses_tools = role == "tool" or message.get("tool_calls")
        reply_format = self._factory.tool_format if uses_tools else self._format
        if self._history:
            reply_format.check_message(message | {"role": role})
        if role == "assistant":
            [parsed] = convert_arguments(dict, [message])
            calls = [
                ToolCall(call["id"], call["function"]["name"], call["function"]["arguments"])
                for call in parsed.get("tool_calls", ())
            ]
            name = {"name": message["name"]} if "name" in message else {}
            message = name | reply_format.build_message(
                message.get("reasoning_content"), message["content"], calls
            )
        self._append_messages([message | {"role": role}])

    def _count_tokens_through(self, ids: list[int], text: str) -> int:
        """Return how many of `ids` it takes to reach the end of `text`."""
        return bisect_left(range(len(ids)), True, key=lambda count: text in self._chat.decode(ids[:count]))


class AgentTranscriptFactory:
    """Starts conversations with whichever tools and chat-template variables an agent's call has."""

    def __init__(self, factory: TranscriptFactory) -> None:
        self._factory = factory
        self.start = lru_cache(_MAX_CACHED_TOOL_SETS)(self._start)
        self.shows_call_ids = "tool_call_id" in factory.chat.template.source

    def usable_variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Return the chat-template variables that the template reads and `data.template_kwargs` allows."""
        template = self._factory.chat.template
        return {
            name: value
            for name, value in variables.items()
            if re.search(rf"\b{re.escape(name)}\b", template.source)
            and template.kwargs.get(name, value) == value
        }

    def _start(self, settings: str) -> AgentTranscript:
        """Return an empty conversation. `settings` is `[tools, template variables]` as JSON."""
        tools, template_kwargs = without_markers(json.loads(settings))
        return AgentTranscript(self._factory.with_tools(tools) if tools else self._factory, template_kwargs)


class AgentPrompt(NamedTuple):
    """The conversation that one call asks the model to continue."""

    transcript: AgentTranscript
    context: str  # a digest of the call's messages, tools and template variables
    parent: str | None  # the id of the latest reply of the model among the call's messages
    first_new: int  # the index of the first message after that reply


@dataclass(frozen=True)
class _SentReply:
    id: str
    reasoning: str
    call_ids: list[str]
    transcript: AgentTranscript


class ReplyTree:
    """The replies that the model has given in one episode, each under the conversation that it answered."""

    def __init__(self, transcripts: AgentTranscriptFactory) -> None:
        self._transcripts = transcripts
        self._replies: dict[str, list[_SentReply]] = {}  # by `_reply_key`
        self._contexts: dict[tuple[str, str], tuple[Message, str]] = {}  # see `_extend`

    def find(self, messages: Messages, tools: Any, template_kwargs: dict[str, Any]) -> AgentPrompt:
        """Return a call's prompt, built on the latest reply of the model that its messages send back."""
        settings = json.dumps([tools, template_kwargs])
        transcript, context, parent, first_new = self._transcripts.start(settings), digest(settings), None, 0
        for index, message in enumerate(messages):
            if sent := message["role"] == "assistant" and self._match(context, message):
                transcript, context, parent, first_new = sent.transcript, sent.id, sent.id, index + 1
            else:
                context = self._extend(context, message)
        return AgentPrompt(transcript.with_messages(messages[first_new:]), context, parent, first_new)

    def add(self, context: str, reply_id: str, reply: AgentReply, transcript: AgentTranscript) -> None:
        """Record a reply to the prompt whose digest is `context`. `transcript` ends with the reply."""
        calls = [(call.name, json.dumps(call.arguments)) for call in reply.calls]
        call_ids = [call.id for call in reply.calls]
        sent = _SentReply(reply_id, (reply.reasoning or "").strip(), call_ids, transcript)
        self._replies.setdefault(_reply_key(context, reply.content, calls), []).append(sent)

    def _extend(self, context: str, message: Message) -> str:
        """Return the digest of a conversation with one more message. Every later call needs it again."""
        key = context, message["content"]
        if key not in self._contexts or self._contexts[key][0] != message:
            self._contexts[key] = message, digest(context, message)
        return self._contexts[key][1]

    def _match(self, context: str, message: Message) -> _SentReply | None:
        """Return the first recorded reply that `message` is a copy of, with or without its reasoning."""
        calls = message.get("tool_calls", [])
        functions = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
        try:
            replies = self._replies.get(_reply_key(context, message["content"], functions), [])
        except (ValueError, RecursionError):  # arguments that are not JSON
            return None
        reasoning = message.get("reasoning_content", "").strip()
        replies = [sent for sent in replies if reasoning in ("", sent.reasoning)]
        same_ids = [sent for sent in replies if sent.call_ids == [call["id"] for call in calls]]
        # Some clients give tool calls new ids, which is no edit unless the model gets to see them.
        return next(iter(same_ids if self._transcripts.shows_call_ids else same_ids or replies), None)


def digest(*values: Any) -> str:
    """Hash bytes and JSON values into hex digits."""
    parts = (value if isinstance(value, bytes) else json.dumps(value).encode() for value in values)
    return hashlib.blake2b(b"\0".join(parts), digest_size=16).hexdigest()


def _reply_key(context: str, content: str, calls: list[tuple[str, str]]) -> str:
    """Hash a reply, ignoring what clients change: outer white space, and how arguments are serialised."""
    parsed = [(name, json.loads(text, parse_float=_parse_number)) for name, text in calls]
    return digest(context, content.strip(), json.dumps(parsed, sort_keys=True))


def _parse_number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number  # JavaScript writes 2.0 as 2
