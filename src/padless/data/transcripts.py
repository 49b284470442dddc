"""An episode's messages, and the ids that each of its turns sees.

Where the chat template keeps the history, a prompt is the one before, the reply's ids as they were sampled,
and what the template writes after a reply. Where it rewrites the history, a prompt is what it renders.
"""

import json
from collections import OrderedDict
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from padless.batch import Example, Messages, Reply, Tokens, ToolCall
from padless.config import DataConfig
from padless.data.chat import Chat
from padless.data.messages import as_messages
from padless.data.parser import ONE_CALL, Call
from padless.data.pieces import Cutter, with_readable_arguments
from padless.data.prompt_text import Encoder, PromptText
from padless.data.reply_format import ARGUMENT, REASONING, TEXT, ReplyFormat
from padless.data.rows import ignoring
from padless.data.targets import Turn
from padless.data.turns import Dialogue, is_blank, one_turn
from padless.errors import UserError

UNNAMED = "unknown"  # a call whose name cannot be read
_STARTS_KEPT = 256  # groups whose environments may be starting at one time


@dataclass(frozen=True)
class _Start:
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


class Transcripts:
    """One for a run. `tools` are the environment's schemas; without them no calls are read."""

    def __init__(
        self,
        chat: Chat,
        data: DataConfig,
        tools: list[dict[str, Any]] | None,
        response_template: str | None,
        stop: list[str],
    ) -> None:
        if tools and "tools" in chat.template.kwargs:
            raise UserError("The environment has tools of its own. Remove data.template_kwargs.tools.")
        self.chat = chat
        self.data = data
        self.tools = tools or None
        self.stop = list(stop)
        self.format = ReplyFormat(chat, bool(tools))
        self.parser = self.format.parser(self.tools, response_template)
        self.encoder = Encoder(chat)
        self._cutter = Cutter(data, chat, "prompts")
        self._starts: OrderedDict[str, _Start] = OrderedDict()
        if tools:  # a schema that the template cannot write stops the run now
            chat.render(one_turn("user", "?"), self.encoder.hide_all(tools), True)

    def start(self, example: Example, opening: str | None) -> "Transcript":
        """`opening` is what the environment's `reset` returned."""
        key = json.dumps([example.dialogue or example.prompt, opening], default=str)
        if key not in self._starts:
            self._starts[key] = self._start(_dialogue(example), opening or "")
            if len(self._starts) > _STARTS_KEPT:
                self._starts.popitem(last=False)
        return Transcript(self, self._starts[key])

    def _start(self, dialogue: Dialogue, opening: str) -> _Start:
        self._check(dialogue, opening)
        encoder = self.encoder
        turns = self._cutter.unclosed(list(dialogue.prompt))
        tools = encoder.hide_all(self.tools) or encoder.hide_turns(dialogue.tools)
        kwargs = encoder.hide_turns(dialogue.template_kwargs)

        def render(turns: Messages, generate: bool) -> str:
            return self.chat.render(turns, tools, generate, kwargs)

        shown = encoder.hide_turns(_opened(turns, encoder.hide_all(opening), dialogue.continues))
        shown = with_readable_arguments(shown, render)
        history = shown[:-1] if dialogue.continues else shown
        asked = render(history, True)
        text = self._cutter.begun(shown, render) if dialogue.continues else asked
        prompt = encoder.rendered(PromptText(), text)
        begun = encoder.markers.reveal(text[len(asked) :])
        return _Start(
            _opened(turns, opening, dialogue.continues), history, tools, kwargs, prompt, asked, begun
        )

    def _check(self, dialogue: Dialogue, opening: str) -> None:
        if dialogue.raw:
            raise UserError(
                "This prompt is text that marks its own turns, and an environment cannot add to those. "
                "Give the prompt as messages, or as plain text."
            )
        if not opening.strip() and (self.data.source == "env" or is_blank(dialogue.prompt)):
            raise UserError(
                "The environment's reset returned no text, and with data=env that text is the whole "
                "prompt. Return the task from reset, or give prompts with data=file or data=hub."
            )
        for own in (dialogue.tools, dialogue.template_kwargs.get("tools")):
            if self.tools and own and own != self.tools:
                column = "chat_template_kwargs" if own is not dialogue.tools else self.data.columns.tools
                raise UserError(
                    "A row lists other tools than the environment has. To use the environment's, set "
                    f"{ignoring(self.data.ignore_columns, column or 'tools')}."
                )


class Transcript:
    """One episode. Call `prompt`, `add_reply` and `add_observation` by turns."""

    def __init__(self, shared: Transcripts, start: _Start) -> None:
        self.messages: Messages = deepcopy(start.messages)
        self._shared = shared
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
            self._prompt = kept or self._shared.encoder.rendered(self._prompt, text)
            self._asked, self._begun, self._sampled, self._is_current = text, "", None, True
        return self._prompt.ids

    def add_reply(self, ids: list[int], ended: bool) -> Reply:
        """`ids` as they were sampled, with the terminator if any. Without `ended`, they were cut off."""
        self.prompt()
        shared, chat = self._shared, self._shared.chat
        terminator = chat.decode(ids[-1:]) if ended and ids and ids[-1] in chat.stop_ids else ""
        written = chat.decode(ids[:-1] if terminator else ids)
        # A stop string is the model's own text, and may be what closes a call.
        start, stop = min(((written.index(s), s) for s in shared.stop if s in written), default=(None, ""))
        written = shared.parser.begun(self._asked) + self._begun + written[:start] + stop
        parsed = shared.parser.parse(written, terminator)
        calls, readable, content = self._sorted_calls(parsed.calls, parsed.text)

        message = shared.format.message(parsed.reasoning, content, readable)
        shown = shared.encoder.hide_turns(message)
        if readable:
            shown["tool_calls"] = shared.encoder.hide_all(shown["tool_calls"])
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
            self._shared.format.check_role(message["role"])
        self.messages += messages
        self._shown += self._shared.encoder.hide_all(messages)
        self._is_current = self._is_current and not messages

    def _sorted_calls(self, found: list[Call], text: str) -> tuple[list[ToolCall], list[ToolCall], str]:
        """All calls, those that the message lists, and its content, which has the others as written."""
        form = self._shared.format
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
        form, hide = self._shared.format, self._shared.encoder.hide_all
        sign = ""
        if reasoning == "" and form.tags:  # Qwen3 drops an empty block where it would keep a full one
            sign = "" if self._asked.rstrip().endswith(form.tags.closer) else form.tags.closer
        elif reasoning is not None:
            sign = reasoning = REASONING
        calls = [ToolCall(call.id, hide(call.name), {"text": ARGUMENT}) for call in calls]
        return form.message(reasoning, TEXT if text or not calls else "", calls), sign

    def _render(self, turns: Messages) -> str:
        return self._shared.chat.render(turns, self._start.tools, True, self._start.kwargs)

    def _kept(self, reply: _Sampled, text: str) -> PromptText | None:
        """The last prompt, extended by the reply as it was sampled. None if the template rewrites either."""
        form = self._shared.format
        if not text.startswith(self._asked):
            return None
        outlined = self._render([*self._shown[: reply.place], reply.outline, *self._shown[reply.place + 1 :]])
        added = outlined[len(self._asked) :]
        after = form.after_reply(added)
        if after is None or not (outlined.startswith(self._asked) and text.endswith(after)):
            return None
        if reply.reasoning not in added[: len(added) - len(after)]:
            return None
        sampled, after = _joint(self._shared.chat, reply, after)
        ids = np.concatenate([self._prompt.ids, np.array(sampled, np.int32)])
        cuts = tuple(cut for cut in self._prompt.cuts if cut[0] <= len(self._asked))
        return self._shared.encoder.extended(PromptText(text, ids, cuts), after)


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


def _dialogue(example: Example) -> Dialogue:
    if example.dialogue:
        return Dialogue(replies=[], **example.dialogue)
    return Dialogue(
        one_turn("user", example.prompt) if isinstance(example.prompt, str) else example.prompt, []
    )


def _opened(turns: Messages, opening: str, continues: bool) -> Messages:
    """With `opening` at the end of the last user turn, or as one if there is none."""
    if not opening:
        return turns
    if users := [number for number, turn in enumerate(turns) if turn["role"] == "user"]:
        last = users[-1]
        return [
            *turns[:last],
            turns[last] | {"content": turns[last]["content"] + opening},
            *turns[last + 1 :],
        ]
    end = len(turns) - continues
    return turns[:end] + one_turn("user", opening) + turns[end:]
