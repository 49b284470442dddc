"""An episode's messages, and the ids that each of its turns sees.

Where the chat template keeps the history, a prompt is the one before, the reply's ids as they were sampled,
and what the template writes after a reply. Where it rewrites the history, a prompt is what it renders.
"""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from padless.batch import Messages, Reply, Tokens, ToolCall
from padless.data.calls import ONE_CALL, Call
from padless.data.chat import Chat
from padless.data.messages import as_messages
from padless.data.parser import Parser
from padless.data.prompt_text import Encoder, PromptText
from padless.data.reply_format import ARGUMENT, REASONING, TEXT, ReplyFormat
from padless.data.targets import Turn

UNNAMED = "unknown"  # a call whose name cannot be read


class Codec(NamedTuple):
    """Between text and ids, for all of a run's episodes."""

    chat: Chat
    format: ReplyFormat
    parser: Parser
    encoder: Encoder
    stop: list[str]


@dataclass(frozen=True)
class Start:
    """What the episodes of a group share. All but `messages` and `begun` is as the template is given it."""

    messages: Messages
    shown: Messages  # without a reply that the prompt has begun
    tools: Any
    kwargs: dict[str, Any]
    prompt: PromptText
    asked: str  # the prompt's text, without a reply that it has begun
    begun: str


class _Sampled(NamedTuple):
    ids: list[int]
    terminator: str
    place: int  # among the messages
    outline: Turn  # the reply, with a made-up word for each of its parts
    reasoning: str  # what shows that the template has kept the outline's reasoning


class Transcript:
    """One episode. Call `prompt`, `add_reply` and `add_observation` by turns."""

    def __init__(self, codec: Codec, start: Start) -> None:
        self.messages: Messages = deepcopy(start.messages)
        self.prompt_messages = len(start.shown)  # a reply that the prompt has begun is not one of them
        self._codec = codec
        self._start = start
        self._shown = list(start.shown)
        self._prompt, self._asked, self._begun = start.prompt, start.asked, start.begun
        self._sampled: _Sampled | None = None  # the reply that `_prompt` lacks
        self._is_current = True
        self._calls = 0

    def prompt(self) -> Tokens:
        """What the next turn sees."""
        if not self._is_current:
            text = self._render(self._shown)
            kept = self._sampled and self._kept(self._sampled, text)
            self._prompt = kept or self._codec.encoder.rendered(self._prompt, text)
            self._asked, self._begun, self._sampled, self._is_current = text, "", None, True
        return self._prompt.ids

    def add_reply(self, ids: list[int], ended: bool) -> Reply:
        """`ids` as they were sampled, with the terminator if any. Without `ended`, they were cut off."""
        self.prompt()
        codec, chat = self._codec, self._codec.chat
        terminator = chat.decode(ids[-1:]) if ended and ids and ids[-1] in chat.stop_ids else ""
        written = chat.decode(ids[:-1] if terminator else ids)
        # A stop string is the model's own text, and may be what closes a call.
        start, stop = min(((written.index(s), s) for s in codec.stop if s in written), default=(None, ""))
        written = codec.parser.begun(self._asked) + self._begun + written[:start] + stop
        parsed = codec.parser.parse(written, terminator)
        calls, readable, content = self._sorted_calls(parsed.calls, parsed.text)

        message = codec.format.message(parsed.reasoning, content, readable)
        shown = codec.encoder.hide_turns(message)
        if readable:
            shown["tool_calls"] = codec.encoder.hide_all(shown["tool_calls"])
        outline = self._outline(parsed.reasoning, content, readable)
        self._sampled = _Sampled(list(ids), terminator, len(self._shown), *outline)
        self._is_current = False
        # A reply that the prompt had begun gives way to the whole of it.
        self.messages[len(self._shown) :] = [deepcopy(message)]
        self._shown.append(shown)
        return Reply(_without(parsed.text, stop), tuple(calls))

    def add_observation(self, messages: Messages) -> None:
        messages = as_messages(messages, "user", "The observation")
        for message in messages:
            self._codec.format.check_role(message["role"])
        self.messages += messages
        self._shown += self._codec.encoder.hide_all(messages)
        self._is_current = self._is_current and not messages

    def _sorted_calls(self, found: list[Call], text: str) -> tuple[list[ToolCall], list[ToolCall], str]:
        """All calls, those that the message lists, and its content, which has the others as written."""
        form = self._codec.format
        if len(found) > 1 and not form.takes_many_calls:
            found = [Call("".join(call.written for call in found), found[0].name, error=ONE_CALL)]
        calls, listed, texts = [], [], [text]
        for call in found:
            self._calls += 1  # Mistral's templates want an id of nine letters and digits
            calls.append(
                ToolCall(f"call{self._calls:05}", call.name or UNNAMED, call.arguments or {}, call.error)
            )
            if not call.error:
                listed.append(calls[-1])
            elif form.needs_call:
                listed.append(replace(calls[-1], arguments={"malformed": call.written}))
            else:
                texts.append(call.written)
        return calls, listed, "\n".join(filter(None, texts))

    def _outline(self, reasoning: str | None, text: str, calls: list[ToolCall]) -> tuple[Turn, str]:
        """A reply's `outline` and `reasoning`, for `_Sampled`."""
        form, hide = self._codec.format, self._codec.encoder.hide_all
        sign = ""
        if reasoning == "" and form.tags:  # Qwen3 drops an empty block where it would keep a full one
            sign = "" if self._asked.rstrip().endswith(form.tags.closer) else form.tags.closer
        elif reasoning is not None:
            sign = reasoning = REASONING
        calls = [ToolCall(call.id, hide(call.name), {"text": ARGUMENT}) for call in calls]
        return form.message(reasoning, TEXT if text or not calls else "", calls), sign

    def _render(self, turns: Messages) -> str:
        return self._codec.chat.render(turns, self._start.tools, True, self._start.kwargs)

    def _kept(self, reply: _Sampled, text: str) -> PromptText | None:
        """The last prompt, extended by the reply as it was sampled. None if the template rewrites either."""
        form = self._codec.format
        if not text.startswith(self._asked):
            return None
        outlined = self._render([*self._shown[: reply.place], reply.outline, *self._shown[reply.place + 1 :]])
        added = outlined[len(self._asked) :]
        after = form.after_reply(added)
        if after is None or not (outlined.startswith(self._asked) and text.endswith(after)):
            return None
        if reply.reasoning not in added[: len(added) - len(after)]:
            return None
        sampled, after = _joint(self._codec.chat, reply, after)
        ids = np.concatenate([self._prompt.ids, np.array(sampled, np.int32)])
        cuts = tuple(cut for cut in self._prompt.cuts if cut[0] <= len(self._asked))
        return self._codec.encoder.extended(PromptText(text, ids, cuts), after)


def _joint(chat: Chat, reply: _Sampled, after: str) -> tuple[list[int], str]:
    """The reply's ids, and the text that follows them. `after` starts with the template's terminator."""
    ids, terminator = reply.ids, reply.terminator
    if after.startswith(terminator):
        return ids, after[len(terminator) :]
    # gpt-oss's <|return|> becomes <|end|> in the history, and GLM's <|user|> would open the wrong turn.
    if terminator in (chat.end_of_turn, chat.end_of_call):
        return ids[:-1], after
    if terminator in chat.template.source and after.startswith(chat.end_of_turn):  # Llama's <|eom_id|>
        return ids, after[len(chat.end_of_turn) :]
    return ids, after


def _without(text: str, stop: str) -> str:
    """Parsing may have trimmed the white space of a stop string."""
    return text.removesuffix(stop) if text.endswith(stop) else text.removesuffix(stop.strip())
