"""Keep a multi-turn episode's chat messages, and build the token ids of each turn's prompt from them.

If the chat template keeps the history as it is, the next prompt is the previous prompt, then the reply's ids
exactly as sampled, then what the template writes after the reply. If the template rewrites the history, the
next prompt is whatever it renders. Either way, only new text is tokenised.
"""

import json
from collections import OrderedDict
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from padless.batch import Example, Messages, Reply, Tokens, ToolCall
from padless.chat.fields import format_ignore_override
from padless.chat.images import has_marker
from padless.chat.loss_mask import LossMaskSplitter, adapt_arguments
from padless.chat.messages import Dialogue, Message, is_blank, one_turn, to_messages
from padless.chat.reply_format import (
    PROBE_ARGUMENT,
    PROBE_REASONING,
    PROBE_TEXT,
    PROBE_TOOLS,
    ParsedReply,
    ReplyFormat,
    ReplyParser,
)
from padless.chat.special_tokens import SpecialTokenEscaper, compile_any, has_placeholder
from padless.chat.tokenizer import ChatTokenizer
from padless.chat.tool_calls import ONE_CALL, ParsedCall
from padless.config import DataConfig
from padless.errors import UserError
from padless.images.identity import MARKER_START

UNKNOWN_TOOL = "unknown"  # the name given to a call whose name cannot be parsed
_MAX_CACHED_STARTS = 256  # enough for all the groups whose environments may be resetting at one time
_MAX_CACHED_TURNS = 2048


class _Piece(NamedTuple):
    """A part of a prompt, usually one turn, after which the prompt's ids can be cut."""

    text: str
    ids: Tokens


@dataclass(frozen=True, eq=False)
class EncodedPrompt:
    """A prompt's rendered text and its token ids, in pieces that it shares with the prompts that extend it.

    Earlier replies may keep the ids that were sampled, which can differ from tokenising the text again.
    """

    pieces: tuple[_Piece, ...] = ()

    @property
    def text(self) -> str:
        return "".join([piece.text for piece in self.pieces])

    @property
    def ids(self) -> Tokens:
        return np.concatenate([np.zeros(0, np.int64), *[piece.ids for piece in self.pieces]])

    def shared_with(self, text: str) -> tuple[tuple[_Piece, ...], int]:
        """Return the leading pieces that `text` starts with, and the number of their characters."""
        length = 0
        for index, piece in enumerate(self.pieces):
            if not text.startswith(piece.text, length):
                return self.pieces[:index], length
            length += len(piece.text)
        return self.pieces, length


class PromptEncoder:
    """Tokenises a prompt that grows turn by turn, keeping special tokens inside messages as plain text."""

    def __init__(self, chat: ChatTokenizer) -> None:
        self.chat = chat
        control_tokens = set()
        for token in chat.tokenizer.added_tokens_decoder.values():
            is_tag = token.content[:1] + token.content[-1:] in ("<>", "[]")
            if token.special or (is_tag and token.content in chat.template.source):
                control_tokens.add(token.content)
        if tags := chat.reasoning_tags:  # a task may well ask for reasoning between the model's own tags
            control_tokens -= {tags.opener, tags.closer}
        control_tokens.update(chat.escaper.placeholders)
        self.escaper = SpecialTokenEscaper(control_tokens, chat.escaper.backend)
        self._turn_delimiters = compile_any(chat.escaper.placeholders)
        # Turns recur: a system prompt in every episode, and the later turns of a history that was rewritten.
        self._encode_one = lru_cache(_MAX_CACHED_TURNS)(self._tokenise)

    def escape_turn_tokens(self, value: Any) -> Any:
        """Keep turn delimiters such as `<|im_end|>` in `value` as plain text, but not `<tool_call>`."""
        return self.escaper.escape(value, self._turn_delimiters)

    def escape_all(self, value: Any) -> Any:
        """Keep all control tokens in `value` as plain text, so tool output cannot close `<tool_response>`."""
        return self.escaper.escape(value)

    def encode(self, text: str, previous: EncodedPrompt) -> EncodedPrompt:
        """Tokenise `text`, reusing the ids of the `previous` prompt for the prefix that the two share."""
        pieces, length = previous.shared_with(text)
        return self.extend(pieces, text[length:])

    def extend(self, pieces: tuple[_Piece, ...], suffix: str) -> EncodedPrompt:
        """Return the prompt that has these pieces, and then `suffix`."""
        turns = [turn for turn in self.chat.split_turns(suffix) if turn]
        last_id = next((piece.ids[-1] for piece in reversed(pieces) if len(piece.ids)), None)
        if turns and last_id is not None:
            # SentencePiece adds a space at the start of a text. So prepend a token, and strip its id.
            lead = self.chat.end_of_turn if last_id in self.chat.stop_ids else self.chat.anchor
            first = turns.pop(0)
            pieces += (_Piece(first, self._encode_one(lead + first).ids[len(self._encode_one(lead).ids) :]),)
        return EncodedPrompt((*pieces, *map(self._encode_one, turns)))

    def _tokenise(self, text: str) -> _Piece:
        valid = text.encode(errors="replace").decode()  # a tool's output may hold a lone surrogate
        if not has_placeholder(valid):
            ids = self.chat.encode([valid])[0]
        elif MARKER_START in valid:
            ids = self.chat.images.encode(valid, self.escaper.encode)
        else:
            ids = self.escaper.encode(valid)
        return _Piece(text, np.array(ids, np.int64))


@dataclass(frozen=True)
class EpisodeStart:
    """The first prompt of an episode, computed once and shared by all episodes that start the same way."""

    messages: Messages  # unescaped, as rewards and logs see them
    history: Messages  # escaped for the template, and without any prefill
    tools: Any
    template_kwargs: dict[str, Any]
    prompt: EncodedPrompt
    generation_prompt: str  # the prompt's text without any prefill
    prefill: str  # the start of the reply, if the data's prompt ends in an assistant message


class _SampledReply(NamedTuple):
    """A reply that has been sampled, and is not yet part of a prompt."""

    ids: list[int]
    terminator: str
    history_index: int
    probe: Message  # a copy with a marker string for each part, to see how the template renders it
    reasoning_marker: str  # text whose presence shows that the template has kept that copy's reasoning


class Transcript:
    """The conversation of one episode. For each turn, call `prompt`, `add_reply` and `add_observation`."""

    def __init__(self, factory: "TranscriptFactory", start: EpisodeStart) -> None:
        self.messages: Messages = deepcopy(start.messages)
        self.prompt_messages = len(start.history)  # the number of messages before the first reply
        self._chat, self._format, self._parser = factory.chat, factory.format, factory.parser
        self._encoder, self._stop_strings = factory.encoder, factory.stop_strings
        self._start = start
        self._history = list(start.history)
        self._prompt = start.prompt
        self._prefill = start.prefill
        self._pending: _SampledReply | None = None
        self._prompt_is_current = True
        self._num_calls = 0

    def prompt(self) -> Tokens:
        """Return the token ids from which the next turn is generated."""
        if not self._prompt_is_current:
            text = self._render(self._history)
            extended = self._append_sampled_ids(self._pending, text) if self._pending else None
            self._prompt = extended or self._encoder.encode(text, self._prompt)
            self._prefill, self._pending, self._prompt_is_current = "", None, True
        return self._prompt.ids

    def add_reply(self, ids: list[int], ended: bool) -> Reply:
        """Add and parse a reply's sampled ids, with any stop token. `ended` is false if it was cut off."""
        parsed, terminator, stop = self._parse(ids, ended, self._stop_strings)
        calls, message_calls, content = self._assign_calls(parsed.calls, parsed.text)
        self._append_reply(ids, terminator, parsed.reasoning, content, message_calls)
        return Reply(strip_stop(parsed.text, stop), tuple(calls))

    def add_observation(self, messages: Messages) -> None:
        """Add the environment's answer to a reply, such as tool results or a user message."""
        messages = to_messages(messages, "user", "The observation")
        for message in messages:
            self._format.check_message(message)
        self._append_messages(messages)

    @property
    def _generation_prompt(self) -> str:
        """The text of the latest prompt, without any prefill."""
        return self._start.generation_prompt if self._prompt is self._start.prompt else self._prompt.text

    def _append_messages(self, messages: Messages) -> None:
        """Add messages that the model did not sample. Control tokens in them stay plain text."""
        self.messages += messages
        self._history += self._encoder.escape_all(messages)
        if messages:
            self._prompt_is_current = False

    def _parse(self, ids: list[int], ended: bool, stop_strings: list[str]) -> tuple[ParsedReply, str, str]:
        """Parse a reply to the current prompt. Also return the stop token and stop string that ended it."""
        self.prompt()
        chat = self._chat
        terminator = chat.decode(ids[-1:]) if ended and ids and ids[-1] in chat.stop_ids else ""
        text = chat.decode(ids[:-1] if terminator else ids)
        # Keep a stop string for parsing: the model generated it, and it may be a tool call's closing tag.
        stop_at, stop = min(((text.index(s), s) for s in stop_strings if s in text), default=(None, ""))
        text = self._parser.find_prefill(self._generation_prompt) + self._prefill + text[:stop_at] + stop
        return self._parser.parse(text, terminator), terminator, stop

    def _append_reply(
        self, ids: list[int], terminator: str, reasoning: str | None, content: str, calls: list[ToolCall]
    ) -> None:
        """Add a reply's message, and keep its sampled ids for the next prompt."""
        message = self._format.build_message(reasoning, content, calls)
        escaped = self._encoder.escape_turn_tokens(message)
        if calls:
            escaped["tool_calls"] = self._encoder.escape_all(escaped["tool_calls"])
        probe, reasoning_marker = self._build_probe(reasoning, content, calls)
        self._pending = _SampledReply(list(ids), terminator, len(self._history), probe, reasoning_marker)
        self._prompt_is_current = False
        self.messages[len(self._history) :] = [deepcopy(message)]  # replaces any prefill, which it includes
        self._history.append(escaped)

    def _assign_calls(
        self, parsed: list[ParsedCall], text: str
    ) -> tuple[list[ToolCall], list[ToolCall], str]:
        """Give each parsed tool call an id. Return (all calls, the message's `tool_calls`, its `content`).

        A malformed call goes into `content` as text, unless the chat template shows a tool result only after
        a message with `tool_calls`.
        """
        if len(parsed) > 1 and not self._format.allows_parallel_calls:
            parsed = [ParsedCall("".join(call.text for call in parsed), parsed[0].name, error=ONE_CALL)]
        calls, message_calls, texts = [], [], [text]
        for call in parsed:
            self._num_calls += 1
            call_id = f"call{self._num_calls:05}"  # Mistral's templates want nine letters and digits
            calls.append(ToolCall(call_id, call.name or UNKNOWN_TOOL, call.arguments or {}, call.error))
            if not call.error:
                message_calls.append(calls[-1])
            elif self._format.result_needs_call:
                message_calls.append(replace(calls[-1], arguments={"malformed": call.text}))
            else:
                texts.append(call.text)
        return calls, message_calls, "\n".join(filter(None, texts))

    def _build_probe(self, reasoning: str | None, text: str, calls: list[ToolCall]) -> tuple[Message, str]:
        """Build a dummy copy of a reply, with marker strings as its reasoning, text and call arguments.

        Rendering the copy shows what the chat template keeps of the reply. Also return the string that the
        rendered text contains only if the reasoning was kept.
        """
        tags, marker = self._chat.reasoning_tags, ""
        if reasoning == "" and tags:  # Qwen3 drops an empty block where it would keep a full one
            marker = "" if self._generation_prompt.rstrip().endswith(tags.closer) else tags.closer
        elif reasoning is not None:
            marker = reasoning = PROBE_REASONING
        escape = self._encoder.escape_all
        calls = [ToolCall(call.id, escape(call.name), {"text": PROBE_ARGUMENT}) for call in calls]
        return self._format.build_message(reasoning, PROBE_TEXT if text or not calls else "", calls), marker

    def _render(self, messages: Messages) -> str:
        return self._chat.render(messages, self._start.tools, True, self._start.template_kwargs)

    def _append_sampled_ids(self, reply: _SampledReply, text: str) -> EncodedPrompt | None:
        """Build the next prompt as: previous prompt's ids + the reply's sampled ids + the new text's ids.

        `text` is the whole next prompt as the chat template renders it. Return None if the template has
        rewritten the previous prompt or dropped some of the reply.
        """
        previous = self._generation_prompt
        if not text.startswith(previous):
            return None
        index = reply.history_index
        probed = self._render([*self._history[:index], reply.probe, *self._history[index + 1 :]])
        added = probed[len(previous) :]
        after = self._format.find_text_after_probe(added)
        if after is None or not (probed.startswith(previous) and text.endswith(after)):
            return None
        if reply.reasoning_marker not in added[: len(added) - len(after)]:
            return None
        reply_ids, after = _reconcile_terminator(self._chat, reply, after)
        pieces, length = self._prompt.shared_with(previous)  # all but any prefill, which joins the reply
        prefill = [piece.ids for piece in self._prompt.pieces[len(pieces) :]]
        ids = np.concatenate([*prefill, np.array(reply_ids, np.int64)])
        return self._encoder.extend((*pieces, _Piece(text[length : len(text) - len(after)], ids)), after)


def _reconcile_terminator(chat: ChatTokenizer, reply: _SampledReply, after: str) -> tuple[list[int], str]:
    """Join a sampled reply to the chat template's text `after` it, without doubling the end-of-turn token.

    The model may have stopped on another token than the one that the template writes. Return the reply's ids
    for the next prompt, and the text to append to them.
    """
    ids, terminator = reply.ids, reply.terminator
    if after.startswith(terminator):
        return ids, after[len(terminator) :]
    # Use the template's token in place of the sampled one: gpt-oss's <|return|> becomes <|end|> in the
    # history, and GLM's <|user|> is wrong if a tool result comes next.
    if terminator in (chat.end_of_turn, chat.end_of_call):
        return ids[:-1], after
    if terminator in chat.template.source and after.startswith(chat.end_of_turn):  # Llama's <|eom_id|>
        return ids, after[len(chat.end_of_turn) :]
    return ids, after


def strip_stop(text: str, stop: str) -> str:
    """Remove a stop string from the end of parsed text, where parsing may have trimmed its white space."""
    return text.removesuffix(stop) if text.endswith(stop) else text.removesuffix(stop.strip())


class TranscriptFactory:
    """Creates a `Transcript` for each episode of an environment. They all share one parser and encoder.

    `tools` are the environment's tool schemas; without any, tool calls are not parsed. `template_key` is the
    config key of `response_template`, to cite in error messages.
    """

    def __init__(
        self,
        chat: ChatTokenizer,
        data: DataConfig,
        tools: list[dict[str, Any]] | None,
        response_template: str | None,
        stop: list[str],
        template_key: str = "env.response_template",
    ) -> None:
        if tools and "tools" in chat.template.kwargs:
            raise UserError("The environment has tools of its own. Remove data.template_kwargs.tools.")
        self.chat = chat
        self.data = data
        self.tools = tools or None
        self.stop_strings = list(stop)
        self.format = ReplyFormat(chat, bool(tools))
        self.parser = self.format.build_parser(self.tools, response_template, template_key)
        self.encoder = PromptEncoder(chat)
        self._response_template = response_template, template_key
        self._splitter = LossMaskSplitter(data, chat, "prompts")
        self._starts: OrderedDict[str, EpisodeStart] = OrderedDict()
        if tools:  # fail before training if the template cannot render a schema
            chat.render(one_turn("user", "?"), self.encoder.escape_all(tools), True)

    def start(self, example: Example, opening: str | None) -> Transcript:
        """Start an episode from an example's prompt and the text that the environment's `reset` returned."""
        key = json.dumps([example.dialogue or example.prompt, opening], default=str)
        if key not in self._starts:
            self._starts[key] = self._build_start(restore_dialogue(example), opening or "")
            if len(self._starts) > _MAX_CACHED_STARTS:
                self._starts.popitem(last=False)
        return Transcript(self, self._starts[key])

    def with_tools(self, tools: list[dict[str, Any]]) -> "TranscriptFactory":
        """Return a factory for conversations with these tool schemas, which shares this one's encoder."""
        parser, factory = self._tool_parser.with_tools(tools), copy(self)
        factory.tools, factory.format, factory.parser = tools, self.tool_format, parser
        return factory

    @cached_property
    def tool_format(self) -> ReplyFormat:
        """How the chat template formats tool calls. It raises a `UserError` if the template has none."""
        return ReplyFormat(self.chat, has_tools=True)

    @cached_property
    def _tool_parser(self) -> ReplyParser:
        """A parser of calls of a dummy tool. It is kept because choosing a response template is slow."""
        return self.tool_format.build_parser(PROBE_TOOLS, *self._response_template)

    def _build_start(self, dialogue: Dialogue, opening: str) -> EpisodeStart:
        self._validate(dialogue, opening)
        encoder = self.encoder
        messages = self._splitter.strip_terminators(list(dialogue.prompt))
        tools = encoder.escape_all(self.tools) or encoder.escape_turn_tokens(dialogue.tools)
        kwargs = encoder.escape_turn_tokens(dialogue.template_kwargs)

        def render(messages: Messages, generate: bool) -> str:
            return self.chat.render(messages, tools, generate, kwargs)

        escaped = _add_opening(messages, encoder.escape_all(opening), dialogue.continues)
        escaped = adapt_arguments(encoder.escape_turn_tokens(escaped), render)
        history = escaped[:-1] if dialogue.continues else escaped
        generation_prompt = render(history, True)
        text = self._splitter.render_prefill(escaped, render) if dialogue.continues else generation_prompt
        return EpisodeStart(
            messages=_add_opening(messages, opening, dialogue.continues),
            history=history,
            tools=tools,
            template_kwargs=kwargs,
            prompt=encoder.encode(text, EncodedPrompt()),
            generation_prompt=generation_prompt,
            prefill=encoder.escaper.unescape(text[len(generation_prompt) :]),
        )

    def _validate(self, dialogue: Dialogue, opening: str) -> None:
        if dialogue.raw:
            raise UserError(
                "This prompt is already chat-formatted text, so an environment cannot append turns to it. "
                "Give the prompt as messages, or as plain text without the template's special tokens."
            )
        if not opening.strip() and (self.data.source == "env" or is_blank(dialogue.prompt)):
            option = self.data.option
            raise UserError(
                f"The environment's reset returned no text, and with {option('env')} that text is the whole "
                f"prompt. Return the task from reset, or give prompts with {option('file')} or "
                f"{option('hub')}."
            )
        for column, row_tools in (
            (self.data.columns.tools or "tools", dialogue.tools),
            ("chat_template_kwargs", dialogue.template_kwargs.get("tools")),
        ):
            if self.tools and row_tools and row_tools != self.tools:
                raise UserError(
                    "A dataset row's tools differ from the environment's. To use the environment's, set "
                    f"{format_ignore_override(self.data, column)}."
                )


def restore_dialogue(example: Example) -> Dialogue:
    """Return an RL example's prompt as the model sees it, with its system prompt, tools and history."""
    if example.dialogue:
        return Dialogue(replies=[], **example.dialogue)
    prompt = one_turn("user", example.prompt) if isinstance(example.prompt, str) else example.prompt
    return Dialogue(prompt, [])


def prompt_with_images(example: Example) -> str | Messages:
    """Return `example.prompt`, with the images of the row's image columns where the model is shown them."""
    if not (example.dialogue and has_marker(messages := example.dialogue["prompt"])):
        return example.prompt
    is_text = isinstance(example.prompt, str)
    has_own_system = any(isinstance(turn, dict) and turn["role"] == "system" for turn in example.prompt[:1])
    if messages[0]["role"] == "system" and not has_own_system:  # a row without images does not show it either
        messages = messages[1:]
    return messages[0]["content"] if is_text and len(messages) == 1 else messages


def _add_opening(messages: Messages, opening: str, continues: bool) -> Messages:
    """Append `opening`, the text that the environment's `reset` returned, to the last user message.

    If there is no user message, `opening` becomes one.
    """
    if not opening:
        return messages
    if users := [index for index, message in enumerate(messages) if message["role"] == "user"]:
        last = users[-1]
        extended = messages[last] | {"content": messages[last]["content"] + opening}
        return [*messages[:last], extended, *messages[last + 1 :]]
    end = len(messages) - 1 if continues else len(messages)  # a prefill stays last
    return messages[:end] + one_turn("user", opening) + messages[end:]
