"""A prompt as text and as ids, kept side by side so that only new text is ever tokenised."""

import json
from bisect import bisect_left
from collections import OrderedDict
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from padless.batch import Example, Messages, Reply, Tokens, ToolCall
from padless.chat.dialogue import Dialogue, Message, find_reasoning_tags, is_blank, one_turn
from padless.chat.fields import format_ignore_override
from padless.chat.loss_mask import LossMaskSplitter, adapt_arguments
from padless.chat.messages import to_messages
from padless.chat.reply_format import PROBE_ARGUMENT, PROBE_REASONING, PROBE_TEXT, ReplyFormat, ReplyParser
from padless.chat.special_tokens import SpecialTokenEscaper, compile_any
from padless.chat.tokenizer import ChatTokenizer
from padless.chat.tool_calls import ONE_CALL, ParsedCall
from padless.config import DataConfig
from padless.errors import UserError


@dataclass(frozen=True, eq=False)
class EncodedPrompt:
    text: str = ""  # as the template renders it, where the ids have a reply as it was sampled
    ids: Tokens = field(default_factory=lambda: np.zeros(0, np.int32))
    cuts: tuple[tuple[int, int], ...] = ((0, 0),)  # characters and ids that stand for the same start


class PromptEncoder:
    """Keeps control tokens in messages as text, by the stand-ins of `markers.py`."""

    def __init__(self, chat: ChatTokenizer) -> None:
        self.chat = chat
        source = chat.template.source
        added = chat.tokenizer.added_tokens_decoder.values()
        tags = {
            token.content
            for token in added
            if token.special
            or (token.content in source and token.content[0] + token.content[-1] in ("<>", "[]"))
        }
        # A task may well ask for reasoning between the model's own tags.
        tags -= set((find_reasoning_tags(source) or ())[:2])
        self.escaper = SpecialTokenEscaper(tags | chat.escaper.stand_ins.keys(), chat.escaper.backend)
        self._turn_marker = compile_any(chat.escaper.stand_ins)

    def hide_turns(self, value: Any) -> Any:
        """For the data's text and the model's, which may use tokens such as `<tool_call>`."""
        return self.escaper.escape(value, self._turn_marker)

    def hide_all(self, value: Any) -> Any:
        """For an environment's text, which may not even close its own `<tool_response>`."""
        return self.escaper.escape(value)

    def rendered(self, before: EncodedPrompt, text: str) -> EncodedPrompt:
        """`text`, with the ids of `before` for as long as the two agree."""
        agreed = bisect_left(before.cuts, True, key=lambda cut: not text.startswith(before.text[: cut[0]]))
        characters, count = before.cuts[agreed - 1]
        return self.extended(EncodedPrompt(text, before.ids[:count], before.cuts[:agreed]), text[characters:])

    def extended(self, start: EncodedPrompt, end: str) -> EncodedPrompt:
        """`start` has all of its text, and lacks the ids of that text's `end`."""
        pieces = [piece for piece in self.chat.split_turns(end) if piece]
        encoded = self._encode(pieces, start.ids)
        characters, count, cuts = len(start.text) - len(end), len(start.ids), []
        for piece, ids in zip(["", *pieces], [[], *encoded]):
            characters, count = characters + len(piece), count + len(ids)
            cuts.append((characters, count))
        tokens = np.concatenate([start.ids, *(np.array(ids, np.int32) for ids in encoded)])
        return EncodedPrompt(start.text, tokens, (*start.cuts, *cuts))

    def _encode(self, pieces: list[str], before: Tokens) -> list[list[int]]:
        if not (pieces and len(before)):
            return list(map(self._encode_one, pieces))
        # After a lead that is then removed, or the first piece would count as a text's start.
        lead = self.chat.end_of_turn if before[-1] in self.chat.stop_ids else self.chat.anchor
        skipped, first, *others = map(self._encode_one, [lead, lead + pieces[0], *pieces[1:]])
        return [first[len(skipped) :], *others]

    def _encode_one(self, text: str) -> list[int]:
        text = text.encode(errors="replace").decode()  # a tool's output may hold half of a character
        return (
            self.escaper.encode(text)
            if SpecialTokenEscaper.has_placeholder(text)
            else self.chat.encode([text])[0]
        )


# MERGED: An episode's messages, and the ids that each of its turns sees.
# MERGED: Where the chat template keeps the history, a prompt is the one before, the reply's ids as they were sampled,
# MERGED: and what the template writes after a reply. Where it rewrites the history, a prompt is what it renders.

UNKNOWN_TOOL = "unknown"  # a call whose name cannot be read


class TranscriptCodec(NamedTuple):
    """Between text and ids, for all of a run's episodes."""

    chat: ChatTokenizer
    format: ReplyFormat
    parser: ReplyParser
    encoder: PromptEncoder
    stop: list[str]


@dataclass(frozen=True)
class EpisodeStart:
    """What the episodes of a group share. All but `messages` and `begun` is as the template is given it."""

    messages: Messages
    shown: Messages  # without a reply that the prompt has begun
    tools: Any
    kwargs: dict[str, Any]
    prompt: EncodedPrompt
    asked: str  # the prompt's text, without a reply that it has begun
    begun: str


class _SampledReply(NamedTuple):
    ids: list[int]
    terminator: str
    place: int  # among the messages
    outline: Message  # the reply, with a made-up word for each of its parts
    reasoning: str  # what shows that the template has kept the outline's reasoning


class Transcript:
    """One episode. Call `prompt`, `add_reply` and `add_observation` by turns."""

    def __init__(self, codec: TranscriptCodec, start: EpisodeStart) -> None:
        self.messages: Messages = deepcopy(start.messages)
        self.prompt_messages = len(start.shown)  # a reply that the prompt has begun is not one of them
        self._codec = codec
        self._start = start
        self._shown = list(start.shown)
        self._prompt, self._asked, self._begun = start.prompt, start.asked, start.begun
        self._sampled: _SampledReply | None = None  # the reply that `_prompt` lacks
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
        self._sampled = _SampledReply(list(ids), terminator, len(self._shown), *outline)
        self._is_current = False
        # A reply that the prompt had begun gives way to the whole of it.
        self.messages[len(self._shown) :] = [deepcopy(message)]
        self._shown.append(shown)
        return Reply(_strip_stop(parsed.text, stop), tuple(calls))

    def add_observation(self, messages: Messages) -> None:
        messages = to_messages(messages, "user", "The observation")
        for message in messages:
            self._codec.format.check_role(message["role"])
        self.messages += messages
        self._shown += self._codec.encoder.hide_all(messages)
        self._is_current = self._is_current and not messages

    def _sorted_calls(self, found: list[ParsedCall], text: str) -> tuple[list[ToolCall], list[ToolCall], str]:
        """All calls, those that the message lists, and its content, which has the others as written."""
        form = self._codec.format
        if len(found) > 1 and not form.takes_many_calls:
            found = [ParsedCall("".join(call.written for call in found), found[0].name, error=ONE_CALL)]
        calls, listed, texts = [], [], [text]
        for call in found:
            self._calls += 1  # Mistral's templates want an id of nine letters and digits
            calls.append(
                ToolCall(f"call{self._calls:05}", call.name or UNKNOWN_TOOL, call.arguments or {}, call.error)
            )
            if not call.error:
                listed.append(calls[-1])
            elif form.needs_call:
                listed.append(replace(calls[-1], arguments={"malformed": call.written}))
            else:
                texts.append(call.written)
        return calls, listed, "\n".join(filter(None, texts))

    def _outline(self, reasoning: str | None, text: str, calls: list[ToolCall]) -> tuple[Message, str]:
        """A reply's `outline` and `reasoning`, for `_SampledReply`."""
        form, hide = self._codec.format, self._codec.encoder.hide_all
        sign = ""
        if reasoning == "" and form.tags:  # Qwen3 drops an empty block where it would keep a full one
            sign = "" if self._asked.rstrip().endswith(form.tags.closer) else form.tags.closer
        elif reasoning is not None:
            sign = reasoning = PROBE_REASONING
        calls = [ToolCall(call.id, hide(call.name), {"text": PROBE_ARGUMENT}) for call in calls]
        return form.message(reasoning, PROBE_TEXT if text or not calls else "", calls), sign

    def _render(self, turns: Messages) -> str:
        return self._codec.chat.render(turns, self._start.tools, True, self._start.kwargs)

    def _kept(self, reply: _SampledReply, text: str) -> EncodedPrompt | None:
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
        sampled, after = _reconcile_terminator(self._codec.chat, reply, after)
        ids = np.concatenate([self._prompt.ids, np.array(sampled, np.int32)])
        cuts = tuple(cut for cut in self._prompt.cuts if cut[0] <= len(self._asked))
        return self._codec.encoder.extended(EncodedPrompt(text, ids, cuts), after)


def _reconcile_terminator(chat: ChatTokenizer, reply: _SampledReply, after: str) -> tuple[list[int], str]:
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


def _strip_stop(text: str, stop: str) -> str:
    """Parsing may have trimmed the white space of a stop string."""
    return text.removesuffix(stop) if text.endswith(stop) else text.removesuffix(stop.strip())


# MERGED: How a run's episodes start: a row's dialogue, the environment's tools and what its reset said.

_MAX_CACHED_STARTS = 256  # groups whose environments may be starting at one time


class TranscriptFactory:
    """One for a run. `tools` are the environment's schemas; without them no calls are read."""

    def __init__(
        self,
        chat: ChatTokenizer,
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
        form = ReplyFormat(chat, bool(tools))
        self._codec = TranscriptCodec(
            chat, form, form.parser(self.tools, response_template), PromptEncoder(chat), list(stop)
        )
        self._cutter = LossMaskSplitter(data, chat, "prompts")
        self._starts: OrderedDict[str, EpisodeStart] = OrderedDict()
        if tools:  # a schema that the template cannot write stops the run now
            chat.render(one_turn("user", "?"), self._codec.encoder.hide_all(tools), True)

    def start(self, example: Example, opening: str | None) -> Transcript:
        """`opening` is what the environment's `reset` returned."""
        key = json.dumps([example.dialogue or example.prompt, opening], default=str)
        if key not in self._starts:
            self._starts[key] = self._start(_restore_dialogue(example), opening or "")
            if len(self._starts) > _MAX_CACHED_STARTS:
                self._starts.popitem(last=False)
        return Transcript(self._codec, self._starts[key])

    def _start(self, dialogue: Dialogue, opening: str) -> EpisodeStart:
        self._check(dialogue, opening)
        encoder = self._codec.encoder
        turns = self._cutter.unclosed(list(dialogue.prompt))
        tools = encoder.hide_all(self.tools) or encoder.hide_turns(dialogue.tools)
        kwargs = encoder.hide_turns(dialogue.template_kwargs)

        def render(turns: Messages, generate: bool) -> str:
            return self.chat.render(turns, tools, generate, kwargs)

        shown = encoder.hide_turns(_add_opening(turns, encoder.hide_all(opening), dialogue.continues))
        shown = adapt_arguments(shown, render)
        history = shown[:-1] if dialogue.continues else shown
        asked = render(history, True)
        text = self._cutter.begun(shown, render) if dialogue.continues else asked
        prompt = encoder.rendered(EncodedPrompt(), text)
        begun = encoder.escaper.reveal(text[len(asked) :])
        return EpisodeStart(
            _add_opening(turns, opening, dialogue.continues), history, tools, kwargs, prompt, asked, begun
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
                    f"{format_ignore_override(self.data.ignore_columns, column or 'tools')}."
                )


def _restore_dialogue(example: Example) -> Dialogue:
    if example.dialogue:
        return Dialogue(replies=[], **example.dialogue)
    return Dialogue(
        one_turn("user", example.prompt) if isinstance(example.prompt, str) else example.prompt, []
    )


def _add_opening(turns: Messages, opening: str, continues: bool) -> Messages:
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
