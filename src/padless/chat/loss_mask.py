"""The loss mask: which text of a rendered dialogue is trained on, and which is only context.

A reply's *target* is what a model would have to generate after the generation prompt, up to and including
the first token that stops generation. Few chat templates mark the assistant's text, so the target is found
as the difference between two renderings: the prompt, and the prompt with the reply. If any of the reply is
missing from that difference, the run stops.

Context and targets are tokenised separately, as in generation. `data/tokenise.py` does that, and stores a
mask that is 1 on the targets' tokens.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from padless.batch import Kind, Messages
from padless.chat.fields import format_names
from padless.chat.messages import (
    REASONING_FIELDS,
    SENTINEL,
    Dialogue,
    Message,
    ReplyParts,
    UnusableRow,
    convert_arguments,
    split_reply,
)
from padless.chat.template import USE_ANOTHER_TEMPLATE, OmissionChecker
from padless.chat.tokenizer import ChatTokenizer, find_common_prefix
from padless.config import DataConfig
from padless.errors import UserError

# One sequence's text as [context, reply, context, reply, ...]. Only the replies are trained on.
TextSpans = list[str]
RenderFn = Callable[[Messages, bool], str]  # (messages, add_generation_prompt) -> text

_NUM_REPLIES = {"prompts": 0, "replies": 1, "pairs": 2, "labelled": 2}  # the most replies used per row
_ENABLE_THINKING = "+data.template_kwargs.enable_thinking=true"


class LossMaskSplitter:
    """Renders dialogues, and splits the text into context (no loss) and targets (the replies to train on).

    With `scored`, the data is for a reward model, and each dialogue stays one piece of text with no target.
    """

    def __init__(self, data: DataConfig, chat: ChatTokenizer, kind: Kind, scored: bool = False) -> None:
        self.chat, self.scored = chat, scored
        self._num_replies = _NUM_REPLIES[kind]
        self._targets = TargetExtractor(chat)
        self._omissions = OmissionChecker(chat.template, data)
        self._num_escaped_rows = 0
        self._seen_kwargs: set[str] = set()

    def split(self, dialogue: Dialogue) -> list[TextSpans]:
        """Render the dialogue, and return each training sequence as [context, reply, context, reply, ...].

        A preference pair gives two sequences. A conversation gives several if the chat template rewrites
        earlier turns, for instance by dropping their reasoning.
        """
        replies = dialogue.replies[: self._num_replies]
        if dialogue.raw:
            texts = [reply[0]["content"] for reply in replies]
            sequences = self._split_raw(dialogue.prompt[0]["content"], texts)
            return [["".join(spans)] for spans in sequences] if self.scored else sequences
        conversations = [self.strip_terminators(dialogue.prompt + reply) for reply in replies or [[]]]
        tools, kwargs = dialogue.tools, dialogue.template_kwargs
        self._seen_kwargs.update(kwargs)
        if self._needs_escaping(conversations, tools, kwargs):
            self._num_escaped_rows += 1
            conversations, tools, kwargs = self.chat.escaper.swap([conversations, tools, kwargs])

        def render(messages: Messages, generate: bool) -> str:
            return self.chat.render(messages, tools, generate, kwargs)

        conversations = [adapt_arguments(messages, render) for messages in conversations]
        if not replies:
            prompt = conversations[0]
            self._omissions.check(prompt, not dialogue.continues, tools, kwargs)
            return [[self.render_prefill(prompt, render) if dialogue.continues else render(prompt, True)]]
        result = []
        for messages, reply in zip(conversations, replies):
            messages, supervised, prefilled = _find_supervised(messages, dialogue)
            self._omissions.check(messages[: supervised[-1] + 1], False, tools, kwargs)
            if self.scored:
                result.append([render(messages, False)])
                continue
            sequences = self._split_messages(messages, supervised, prefilled, render)
            if self._num_replies == 2 and len(sequences) > 1:
                raise UnusableRow("with a multi-turn reply, whose earlier turns the chat template alters")
            if self.chat.is_plain:
                self._restore_terminator(sequences[-1], reply[supervised[-1] - len(messages)])
            result += sequences
        return result

    def render_prefill(self, messages: Messages, render: RenderFn) -> str:
        """Render a prompt that ends in an unfinished assistant message, which generation will continue."""
        tags, content = self.chat.reasoning_tags, messages[-1].get("content") or ""
        rest = {"role": "assistant", "content": ""}
        if tags and content.lstrip().startswith(tags.opener) and tags.closer not in content:
            rest["content"] = f"{tags.closer}."  # templates expect reasoning to be closed
        prefilled = _join_prefill(messages[-1], rest, SENTINEL)
        return self._split_messages(messages, [len(messages) - 1], prefilled, render)[0][0]

    def strip_terminators(self, messages: Messages) -> Messages:
        """Remove, in place, any EOS token that the data spells out at the end of an assistant message.

        Data prepared for other trainers often has these. Without a chat template, a leading BOS is removed
        too.
        """
        chat = self.chat
        for index, message in enumerate(messages):
            content = message.get("content") or ""
            if message["role"] == "assistant" and content.rstrip().endswith(chat.stop_texts):
                while ends := [stop for stop in chat.stop_texts if content.rstrip().endswith(stop)]:
                    content = content.rstrip().removesuffix(ends[0])
                messages[index] = message | {"content": content}
        if chat.is_plain and chat.bos and messages[0].get("content"):
            messages[0] = messages[0] | {"content": messages[0]["content"].removeprefix(chat.bos)}
        return messages

    def notes(self) -> list[str]:
        """Return notes to print at start-up: rows that contain control tokens, and unused template kwargs."""
        notes = []
        if count := self._num_escaped_rows:
            notes.append(
                f"{count:,} {'row has' if count == 1 else 'rows have'} a control token such as "
                f"{self.chat.end_of_turn} inside a message, where it stays text"
            )
        if unread := sorted(key for key in self._seen_kwargs if key not in self.chat.template.source):
            notes.append(f"the chat template does not read the rows' {format_names(unread)}")
        return notes

    def add_eos(self, text: str) -> str:
        """Return raw text with the EOS after it, unless it ends in a stop token already."""
        has_eos = text.rstrip().endswith(self.chat.stop_texts)
        return text if has_eos else text + (self.chat.tokenizer.eos_token or self.chat.end_of_turn)

    def _split_raw(self, prompt: str, replies: list[str]) -> list[TextSpans]:
        """Return [prompt, reply] for each reply of a plain-text row, adding BOS and EOS where missing."""
        chat = self.chat
        texts = [self.add_eos(reply if prompt else reply.removeprefix(chat.bos)) for reply in replies]
        prompt = chat.bos + prompt.removeprefix(chat.bos)
        return [[prompt, text] for text in texts] or [[prompt]]

    def _split_messages(
        self, messages: Messages, supervised: list[int], prefilled: Message | None, render: RenderFn
    ) -> list[TextSpans]:
        """Render a conversation as [context, reply, context, reply, ...], one reply per `supervised` index.

        A new sequence starts wherever the chat template rewrites earlier turns. If the prompt supplies the
        start of the first reply, `prefilled` is that reply with the marker `SENTINEL` where the supplied part
        ends.
        """
        sequences: list[TextSpans] = []
        text_so_far = ""
        for index in supervised:
            history, reply = messages[:index], prefilled or messages[index]
            precedes_result = index + 1 < len(messages) and messages[index + 1]["role"] == "tool"
            calls_tool = precedes_result or bool(reply.get("tool_calls"))
            prompt = render(history, True)
            target = self._targets.extract(reply, history, prompt, render, calls_tool)
            if prefilled:
                prefill, _, target = target.partition(SENTINEL)
                prompt, prefilled = prompt + prefill, None
            if sequences and prompt.startswith(text_so_far):
                sequences[-1] += [prompt[len(text_so_far) :], target]
            else:
                sequences.append([prompt, target])
            text_so_far = prompt + target
        return sequences

    def _needs_escaping(self, conversations: list[Messages], tools: Any, kwargs: dict[str, Any]) -> bool:
        has_special_token = self.chat.escaper.occurs_in
        for messages in conversations:
            for message in messages:
                is_only_text = len(message) == 2 and "content" in message  # the usual case, and quicker
                if has_special_token(message["content"] if is_only_text else message):
                    return True
        return bool(tools or kwargs) and has_special_token([tools, kwargs])

    def _restore_terminator(self, spans: TextSpans, reply: Message) -> None:
        """If the data ends `reply` with a stop token, end the text with that token, not the default EOS.

        This applies only to models without a chat template.
        """
        content = (reply.get("content") or "").rstrip()
        for terminator in filter(content.endswith, self.chat.terminators):
            spans[-1] = spans[-1].removesuffix(self.chat.end_of_turn) + terminator


def _find_supervised(messages: Messages, dialogue: Dialogue) -> tuple[Messages, list[int], Message | None]:
    """Find the assistant messages to train on: those after the prompt whose `weight` is not 0.

    If the prompt ends in an unfinished assistant message (a prefill), it is merged with the reply that
    continues it. Return the messages after that merge, the indices to train on, and a copy of the merged
    reply with the marker `SENTINEL` at the join (None if there is no prefill to mark).
    """
    start, prefilled = len(dialogue.prompt), None
    if dialogue.continues and start < len(messages) and messages[start]["role"] == "assistant":
        start -= 1
        prefill, rest = messages[start : start + 2]
        messages = [*messages[:start], _join_prefill(prefill, rest, ""), *messages[start + 2 :]]
        if rest.get("weight") != 0:
            prefilled = _join_prefill(prefill, rest, SENTINEL)
    replies = [index for index in range(start, len(messages)) if messages[index]["role"] == "assistant"]
    supervised = [index for index in replies if messages[index].get("weight") != 0]
    if not supervised:
        raise UnusableRow("with no reply")
    return messages, supervised, prefilled


def _join_prefill(prefill: Message, rest: Message, separator: str) -> Message:
    """Merge the unfinished assistant message that ends a prompt with the reply that continues it."""
    if prefill.get("tool_calls") or any(rest.get(field) for field in REASONING_FIELDS):
        raise UserError(
            "The prompt ends in an assistant message, but the completion cannot continue it: either that "
            "message has a tool call, or the completion has a reasoning field. "
            "End the prompt with a user or tool message."
        )
    content = (prefill.get("content") or "") + separator + (rest.get("content") or "")
    return {key: value for key, value in prefill.items() if key != "weight"} | rest | {"content": content}


def adapt_arguments(messages: Messages, render: RenderFn) -> Messages:
    """Convert tool calls' arguments to the form that the chat template needs: a dict, or a JSON string."""
    calls = [call.get("function", call) for message in messages for call in message.get("tool_calls") or ()]
    if not calls:
        return messages
    texts = [call["arguments"] for call in calls if isinstance(call.get("arguments"), str)]
    try:
        rendered = render(messages, False)
    except UserError as error:
        converted = convert_arguments(dict if texts else str, messages)
        try:
            render(converted, False)
        except UserError:
            raise error from None
        return converted
    # Arguments given as a JSON string must appear verbatim. A template that expects a dict would quote them
    # again.
    intact = all(text in rendered and json.dumps(text, ensure_ascii=False) not in rendered for text in texts)
    return messages if intact else convert_arguments(dict, messages)


class TargetExtractor:
    """Finds the text that a model must generate for one assistant message, and checks that it is complete."""

    def __init__(self, chat: ChatTokenizer) -> None:
        self.chat = chat
        self._error = chat.template.error
        self._tags = chat.reasoning_tags

    def extract(
        self, reply: Message, history: Messages, prompt: str, render: RenderFn, calls_tool: bool
    ) -> str:
        """Return the text that the model must generate for `reply`, including the token that ends the turn.

        `prompt` is `history` rendered with `add_generation_prompt=True`.
        """
        parts = split_reply(reply, self._tags)
        if parts.reasoning.strip() and self._tags and prompt.rstrip().endswith(self._tags.closer):
            raise self._error(
                "closes the reasoning block in the prompt (thinking is off), but this reply has reasoning",
                f"Turn thinking on, which for most templates is {_ENABLE_THINKING}.",
            )

        def build_target(message: Message, reasoning_block: str = "") -> str:
            text = reasoning_block + self._render_reply(message, history, prompt, render)
            text, terminator = self._split_terminator(self._fit_reasoning_tags(prompt, text), calls_tool)
            self._check_complete(text, reply, parts)
            self._check_no_extra_tags(text, prompt, reply, parts)
            return text + terminator

        try:
            return build_target(reply)
        except UserError:
            for message, reasoning_block in self._iter_reasoning_variants(reply, parts):
                with suppress(UserError):
                    return build_target(message, reasoning_block)
            raise

    def _iter_reasoning_variants(self, reply: Message, parts: ReplyParts) -> Iterator[tuple[Message, str]]:
        """Yield rewrites of `reply` to try when the chat template drops or garbles its reasoning.

        Each is (message, text to put before the rendered message). One moves the reasoning into fields such
        as `reasoning_content`, and the other writes the `<think>` block without the template's help.
        """
        if not (parts.reasoning or parts.block):
            return
        answer = {key: value for key, value in reply.items() if key not in REASONING_FIELDS}
        answer["content"] = parts.answer
        reasoning = parts.reasoning.strip()
        if reasoning:
            yield answer | dict.fromkeys(REASONING_FIELDS, reasoning), ""
        if self._tags:  # some templates strip the reasoning even from the last reply
            yield answer, (parts.block or self._tags.wrap(reasoning)) if reasoning else ""

    def _render_reply(self, reply: Message, history: Messages, prompt: str, render: RenderFn) -> str:
        """Return what the chat template adds after the generation prompt when `reply` is appended."""
        finished = render([*history, reply], False)
        if finished.startswith(prompt):
            return finished[len(prompt) :]
        suffix = self.chat.generation_suffix
        shared = prompt.removesuffix(suffix)
        if not finished.startswith(shared):
            # The template renders earlier turns differently once the reply is added. So put a marker at the
            # end of the last earlier message, and compare only the text after it.
            marker = SENTINEL[::-1]  # a prefilled reply has `SENTINEL` itself
            marked = [*history[:-1], history[-1] | {"content": (history[-1].get("content") or "") + marker}]
            _, in_prompt, prompt = render(marked, True).rpartition(marker)
            _, in_finished, finished = render([*marked, reply], False).rpartition(marker)
            if not (in_prompt and in_finished):
                raise self._error(
                    "drops the end of the message before a reply, so the reply's start cannot be found"
                )
            shared = prompt if finished.startswith(prompt) else find_common_prefix(prompt, finished)
            suffix = prompt[len(shared) :]
        text = finished[len(shared) :]
        if not suffix.strip() or self._is_empty_reasoning(suffix):
            return text
        # The generation prompt ends in text that the finished dialogue lacks, such as `<answer>`. Accept that
        # only if the reply's content starts right there and closes each tag that this text opens.
        head = render([*history, reply | {"content": SENTINEL}], False).partition(SENTINEL)[0]
        closed = all(f"</{tag}>" in suffix + text for tag in re.findall(r"<([\w:]+)>", suffix))
        if not (closed and head.rstrip().endswith(shared.rstrip())):
            fault = f"ends the generation prompt with {suffix[-60:]!r}, which this reply does not continue"
            raise self._error(fault)
        return text.removeprefix(suffix.strip())

    def _is_empty_reasoning(self, text: str) -> bool:
        if not self._tags:
            return False
        return not text.strip().removeprefix(self._tags.opener).removesuffix(self._tags.closer).strip()

    def _fit_reasoning_tags(self, prompt: str, text: str) -> str:
        """If the prompt ends in `<think>`, give the reply's `text` a `</think>` but no second `<think>`."""
        tags = self._tags
        if not (tags and prompt.rstrip().endswith(tags.opener)):
            return text
        space = prompt[len(prompt.rstrip()) :]
        if text.lstrip().startswith(tags.opener):
            text = text.lstrip().removeprefix(tags.opener).removeprefix(space)
            if tags.closer not in text:
                raise UserError(f"A reply opens {tags.opener} and never closes it.")
        if tags.closer in text:
            return text
        return (f"{space}{tags.closer}{tags.gap}" if space and tags.gap else tags.closer) + text

    def _split_terminator(self, text: str, calls_tool: bool) -> tuple[str, str]:
        """Cut `text` at the first token that ends a reply, and return (text before it, that token).

        If there is no such token, the template's usual end-of-turn or end-of-tool-call token is returned.
        """
        chat = self.chat
        if chat.is_plain:  # text that is already formatted may have terminators in the middle
            return text.removesuffix(chat.end_of_turn), chat.end_of_turn
        if end := chat.terminator_pattern.search(text):
            return text[: end.start()], end[0]
        return text.removesuffix(chat.trailer), chat.end_of_call if calls_tool else chat.end_of_turn

    def _check_complete(self, text: str, reply: Message, parts: ReplyParts) -> None:
        """Raise unless the rendered `text` has all of the reply's reasoning, answer and tool calls."""
        calls = reply.get("tool_calls")
        if not _contains_in_order(text, (parts.reasoning, parts.answer)):
            if parts.reasoning and _contains_in_order(text, (parts.answer,)):
                remedy = f"{USE_ANOTHER_TEMPLATE} Or write the reasoning into the content, or remove it."
                raise self._error("leaves out a reply's reasoning", remedy)
            when = " where it also calls a tool" if calls else ""
            raise self._error(f"leaves out some of a reply's content{when}")
        if calls:
            functions = [call.get("function", call) for call in calls]
            if not _contains_in_order(text, (str(function["name"]) for function in functions)):
                raise self._error("leaves out tool calls")
            arguments = [_parse_arguments(function.get("arguments")) for function in functions]
            if not _contains_words(text, arguments):
                raise self._error("leaves out some of a tool call's arguments")

    def _check_no_extra_tags(self, text: str, prompt: str, reply: Message, parts: ReplyParts) -> None:
        """Raise if the template adds a reasoning block to a reply whose content already has one."""
        tags = self._tags
        if not (tags and (parts.block or parts.answer.lstrip().startswith(tags.opener))):
            return
        quoted = f"{parts.reasoning} {parts.answer} {reply.get('tool_calls')}"
        openers = text.count(tags.opener) - quoted.count(tags.opener)
        closers = text.count(tags.closer) - quoted.count(tags.closer)
        if prompt.rstrip().endswith(tags.closer):  # an empty block in the prompt
            openers, closers = openers + 1, closers + 1
        elif prompt.rstrip().endswith(tags.opener):
            openers += 1
        # Without a closed reasoning block, the reply's own `<think>` is in `quoted`, so any that is left came
        # from the template.
        has_extra = max(openers, closers) > 1 if parts.block else openers > 0
        if has_extra:
            remedy = "Give each reply one reasoning block, with its closing tag."
            raise self._error(f"adds a second {tags.opener} block to a reply that already has one", remedy)


def _contains_in_order(text: str, parts: Iterable[str]) -> bool:
    """Return whether the strings in `parts` occur in `text` in order, ignoring differences in white space."""
    position = 0
    for part in parts:
        words = (part,) if text.find(part, position) >= 0 else part.split()
        for word in words:
            position = text.find(word, position)
            if position < 0:
                return False
            position += len(word)
    return True


def _parse_arguments(arguments: Any) -> Any:
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(arguments)
    return arguments


def _contains_words(text: str, value: Any) -> bool:
    """Return whether every run of ASCII letters and digits in the nested `value` also occurs in `text`.

    Comparing only these ignores how a chat template quotes and escapes the value.
    """
    position = 0
    for word in _iter_words(value):
        position = text.find(word, position)  # the words are usually in order, which keeps this linear
        if position < 0:
            position = text.find(word)
        if position < 0:
            return False
    return True


def _iter_words(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [item for pair in value.items() if pair[1] is not None for item in pair]
    if isinstance(value, list):
        for item in value:
            yield from _iter_words(item)
    elif type(value) in (str, int):
        yield from re.findall("[A-Za-z0-9]+", str(value))
