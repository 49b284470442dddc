"""A reply's target: what a model would have to generate after the prompt that its template renders.

Few templates mark what the assistant wrote, so the target is what the dialogue's text gains over that prompt,
up to the first token that stops generation. It is never guessed: all of the reply is in it, or the run stops.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from padless.batch import Kind, Messages
from padless.chat.dialogue import (
    REASONING_FIELDS,
    SENTINEL,
    Dialogue,
    Message,
    ReplyParts,
    UnusableRow,
    find_reasoning_tags,
    split_reply,
)
from padless.chat.fields import format_names
from padless.chat.messages import convert_arguments
from padless.chat.special_tokens import compile_any
from padless.chat.template import USE_ANOTHER_TEMPLATE, OmissionChecker
from padless.chat.tokenizer import ChatTokenizer, find_common_prefix
from padless.config import DataConfig
from padless.errors import UserError

RenderFn = Callable[[Messages, bool], str]  # turns, and whether to ask for a reply

_ENABLE_THINKING = "+data.template_kwargs.enable_thinking=true"


class TargetExtractor:
    def __init__(self, chat: ChatTokenizer) -> None:
        self.chat = chat
        self.refusal = chat.template.refusal
        self.tags = find_reasoning_tags(chat.template.source)
        self._terminator = compile_any(chat.terminators)

    def of(self, turn: Message, history: Messages, prompt: str, render: RenderFn, calls: bool) -> str:
        """`prompt` is `history`, rendered for generation. With `calls`, a tool speaks next."""
        parts = split_reply(turn, self.tags)
        if parts.reasoning.strip() and self.tags and prompt.rstrip().endswith(self.tags.closer):
            raise self.refusal(
                "closes the reasoning in its prompt, and this reply has some",
                f"Turn its thinking on, which for most templates is {_ENABLE_THINKING}.",
            )

        def target(form: Message, block: str = "") -> str:
            text = self._fitted(prompt, block + self._written(form, history, prompt, render))
            text, terminator = self._ended(text, calls)
            self._check(text, prompt, turn, parts)
            return text + terminator

        try:
            return target(turn)
        except UserError:
            for form, block in self._other_forms(turn, parts):
                with suppress(UserError):
                    return target(form, block)
            raise

    def _other_forms(self, turn: Message, parts: ReplyParts) -> Iterator[tuple[Message, str]]:
        """The reasoning in each place that a template may read it from, then before the rendered answer."""
        if parts.reasoning or parts.block:
            answer = {key: value for key, value in turn.items() if key not in REASONING_FIELDS}
            answer["content"] = parts.answer
            if reasoning := parts.reasoning.strip():
                yield answer | dict.fromkeys(REASONING_FIELDS, reasoning), ""
            if self.tags:  # some templates strip it even from the last reply
                yield answer, (parts.block or self.tags.around(reasoning)) if reasoning else ""

    def _written(self, turn: Message, history: Messages, prompt: str, render: RenderFn) -> str:
        """The template's text for `turn`, from where it parts from the prompt."""
        finished = render([*history, turn], False)
        if finished.startswith(prompt):
            return finished[len(prompt) :]
        opener = self.chat.opener
        shared = prompt.removesuffix(opener)
        if not finished.startswith(shared):
            # Answering rewrote the history, so the two are compared from the end of its last turn.
            marked = [*history[:-1], history[-1] | {"content": (history[-1].get("content") or "") + SENTINEL}]
            _, found, prompt = render(marked, True).rpartition(SENTINEL)
            _, found_again, finished = render([*marked, turn], False).rpartition(SENTINEL)
            if not (found and found_again):
                raise self.refusal("rewrites the turn before a reply, so the reply's start cannot be found")
            shared = prompt if finished.startswith(prompt) else find_common_prefix(prompt, finished)
            opener = prompt[len(shared) :]
        written = finished[len(shared) :]
        if not opener.strip() or (self.tags and self._is_empty_block(opener)):
            return written
        # Anything else that the prompt alone has must come right before the content, which closes its tags.
        head = render([*history, turn | {"content": SENTINEL}], False).partition(SENTINEL)[0]
        closed = all(f"</{tag}>" in opener + written for tag in re.findall(r"<([\w:]+)>", opener))
        if not (closed and head.rstrip().endswith(shared.rstrip())):
            raise self.refusal(
                f"asks for a reply with {opener[-60:]!r}, and this reply does not continue that"
            )
        return written.removeprefix(opener.strip())

    def _is_empty_block(self, text: str) -> bool:
        assert self.tags
        return not text.strip().removeprefix(self.tags.opener).removesuffix(self.tags.closer).strip()

    def _fitted(self, prompt: str, text: str) -> str:
        """After a prompt that opens the reasoning, a reply does not open it again, and does close it."""
        tags = self.tags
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

    def _ended(self, text: str, calls: bool) -> tuple[str, str]:
        """The text before the terminator, and the terminator."""
        chat = self.chat
        if chat.is_plain:  # formatted text may hold terminators of its own
            return text.removesuffix(chat.end_of_turn), chat.end_of_turn
        if end := self._terminator.search(text):
            return text[: end.start()], end[0]
        return text.removesuffix(chat.trailer), chat.end_of_call if calls else chat.end_of_turn

    def _check(self, text: str, prompt: str, turn: Message, parts: ReplyParts) -> None:
        if not _contains_in_order(text, (parts.reasoning, parts.answer)):
            if parts.reasoning and _contains_in_order(text, (parts.answer,)):
                remedy = f"{USE_ANOTHER_TEMPLATE} Or write the reasoning into the content, or remove it."
                raise self.refusal("leaves out a reply's reasoning", remedy)
            beside = " where it also calls a tool" if turn.get("tool_calls") else ""
            raise self.refusal(f"leaves out some of a reply's content{beside}")
        if calls := turn.get("tool_calls"):
            functions = [call.get("function", call) for call in calls]
            if not _contains_in_order(text, (str(function["name"]) for function in functions)):
                raise self.refusal("leaves out tool calls")
            if not _contains_words(
                text, [_parse_arguments(function.get("arguments")) for function in functions]
            ):
                raise self.refusal("leaves out some of a tool call's arguments")
        tags = self.tags
        if tags and (parts.block or parts.answer.lstrip().startswith(tags.opener)):
            start = prompt.rstrip()
            own = f"{parts.reasoning} {parts.answer} {calls}"
            # An empty block in the prompt stands for both tags.
            openers = start.endswith((tags.opener, tags.closer)) + text.count(tags.opener)
            closers = start.endswith(tags.closer) + text.count(tags.closer)
            if not parts.block:
                repeated = openers > own.count(tags.opener)
            else:
                repeated = openers > own.count(tags.opener) + 1 or closers > own.count(tags.closer) + 1
            if repeated:
                remedy = "Give a reply's reasoning once, and close it."
                raise self.refusal(f"writes a {tags.opener} block beside the one in this reply", remedy)


def _contains_in_order(text: str, parts: Iterable[str]) -> bool:
    """Whether `text` has the parts one after another. Templates may change their white space."""
    position = 0
    for part in parts:
        for word in (part,) if text.find(part, position) >= 0 else part.split():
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
    """Templates quote, escape and sort arguments in many ways, none of which changes an ASCII word."""
    position = 0
    for word in _iter_words(value):
        if (position := text.find(word, position)) < 0 and (position := text.find(word)) < 0:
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


# MERGED: Dialogues as text, cut where supervision starts and stops.
# MERGED: The pieces are tokenised apart, as a prompt and its reply are in generation.

# One sequence: its prompt, then a reply, then by turns what comes before the next reply and that reply.
TextSpans = list[str]


class LossMaskSplitter:
    def __init__(self, data: DataConfig, chat: ChatTokenizer, kind: Kind, whole: bool = False) -> None:
        """With `whole`, each side is one piece: the dialogue as `apply_chat_template` writes it."""
        self.chat, self.whole = chat, whole
        self.sides = {"prompts": 0, "replies": 1, "pairs": 2, "labelled": 2}[kind]
        self.targets = TargetExtractor(chat)
        self.omissions = OmissionChecker(chat.template, data)
        self.rows_with_markers = 0
        self.kwargs_given: set[str] = set()

    def notes(self) -> list[str]:
        """For the run's summary, once every row is cut."""
        notes = []
        if count := self.rows_with_markers:
            notes.append(
                f"{count:,} {'row has' if count == 1 else 'rows have'} a control token such as "
                f"{self.chat.end_of_turn} inside a message, where it stays text"
            )
        if unread := sorted(key for key in self.kwargs_given if key not in self.chat.template.source):
            notes.append(f"the chat template does not read the rows' {format_names(unread)}")
        return notes

    def cut(self, dialogue: Dialogue) -> list[TextSpans]:
        replies = dialogue.replies[: self.sides]
        if dialogue.raw:
            cuts = self._raw(dialogue.prompt[0]["content"], [reply[0]["content"] for reply in replies])
            return [["".join(pieces)] for pieces in cuts] if self.whole else cuts
        sides = [self.unclosed(dialogue.prompt + reply) for reply in replies or [[]]]
        tools, kwargs = dialogue.tools, dialogue.template_kwargs
        self.kwargs_given.update(kwargs)
        if self._spells_marker(sides, tools, kwargs):
            self.rows_with_markers += 1
            sides, tools, kwargs = self.chat.escaper.swap([sides, tools, kwargs])

        def render(turns: Messages, generate: bool) -> str:
            return self.chat.render(turns, tools, generate, kwargs)

        sides = [adapt_arguments(turns, render) for turns in sides]
        if not replies:
            self.omissions.check(sides[0], not dialogue.continues, tools, kwargs)
            return [[self.begun(sides[0], render) if dialogue.continues else render(sides[0], True)]]
        cuts = []
        for turns, reply in zip(sides, replies):
            turns, supervised, marked = _find_supervised(turns, len(dialogue.prompt), dialogue.continues)
            self.omissions.check(turns[: supervised[-1] + 1], False, tools, kwargs)
            if self.whole:
                cuts.append([render(turns, False)])
                continue
            sequences = self._sequences(turns, supervised, marked, render)
            if self.sides == 2 and len(sequences) > 1:
                raise UnusableRow("with several turns in one reply, which this chat template rewrites")
            if self.chat.is_plain:
                self._keep_terminator(sequences[-1], reply[supervised[-1] - len(turns)])
            cuts += sequences
        return cuts

    def _raw(self, prompt: str, replies: list[str]) -> list[TextSpans]:
        """Running text stays as it is, and gains the BOS and the EOS that it lacks."""
        chat = self.chat
        eos = chat.tokenizer.eos_token or chat.end_of_turn
        texts = [reply if prompt else reply.removeprefix(chat.bos) for reply in replies]
        texts = [text if text.rstrip().endswith(chat.stop_texts) else text + eos for text in texts]
        prompt = chat.bos + prompt.removeprefix(chat.bos)
        return [[prompt, text] for text in texts] or [[prompt]]

    def _sequences(
        self, turns: Messages, supervised: list[int], marked: Message | None, render: RenderFn
    ) -> list[TextSpans]:
        """One sequence for as long as the template leaves the earlier turns as they were generated.

        `marked` stands for the first reply if the prompt has begun it, with PLACE where it goes on.
        """
        sequences: list[TextSpans] = []
        so_far = ""
        for number in supervised:
            history, turn = turns[:number], marked or turns[number]
            calls = bool(turn.get("tool_calls")) or (
                number + 1 < len(turns) and turns[number + 1]["role"] == "tool"
            )
            prompt = render(history, True)
            target = self.targets.of(turn, history, prompt, render, calls)
            if marked:
                begun, _, target = target.partition(SENTINEL)
                prompt, marked = prompt + begun, None
            if sequences and prompt.startswith(so_far):
                sequences[-1] += [prompt[len(so_far) :], target]
            else:
                sequences.append([prompt, target])
            so_far = prompt + target
        return sequences

    def begun(self, turns: Messages, render: RenderFn) -> str:
        """The prompt whose last turn generation goes on with."""
        tags, content = self.targets.tags, turns[-1].get("content") or ""
        reasons = tags and content.lstrip().startswith(tags.opener) and tags.closer not in content
        rest = {"role": "assistant", "content": f"{tags.closer}." if tags and reasons else ""}
        return self._sequences(turns, [len(turns) - 1], _join_prefill(turns[-1], rest, SENTINEL), render)[0][
            0
        ]

    def _spells_marker(self, sides: list[Messages], tools: Any, kwargs: dict[str, Any]) -> bool:
        are_in = self.chat.escaper.are_in
        for turns in sides:
            for turn in turns:
                if are_in(turn["content"] if len(turn) == 2 and "content" in turn else turn):
                    return True
        return bool(tools or kwargs) and are_in([tools, kwargs])

    def unclosed(self, turns: Messages) -> Messages:
        """Data that was prepared for other trainers often has its own terminators, or its own BOS."""
        chat = self.chat
        for number, turn in enumerate(turns):
            content = turn.get("content") or ""
            if turn["role"] == "assistant" and content.rstrip().endswith(chat.stop_texts):
                while ends := [stop for stop in chat.stop_texts if content.rstrip().endswith(stop)]:
                    content = content.rstrip().removesuffix(ends[0])
                turns[number] = turn | {"content": content}
        if chat.is_plain and chat.bos and turns[0].get("content"):
            turns[0] = turns[0] | {"content": turns[0]["content"].removeprefix(chat.bos)}
        return turns

    def _keep_terminator(self, pieces: TextSpans, reply: Message) -> None:
        """Without a template, text that is already formatted ends as it was written."""
        written = (reply.get("content") or "").rstrip()
        for terminator in filter(written.endswith, self.chat.terminators):
            pieces[-1] = pieces[-1].removesuffix(self.chat.end_of_turn) + terminator


def _find_supervised(
    turns: Messages, start: int, continues: bool
) -> tuple[Messages, list[int], Message | None]:
    """The turns with a begun reply as one, which of them are learnt, and that reply with its PLACE."""
    marked = None
    if continues and start < len(turns) and turns[start]["role"] == "assistant":
        start -= 1
        begun, rest = turns[start : start + 2]
        turns = [*turns[:start], _join_prefill(begun, rest, ""), *turns[start + 2 :]]
        marked = _join_prefill(begun, rest, SENTINEL) if rest.get("weight") != 0 else None
    replies = [number for number in range(start, len(turns)) if turns[number]["role"] == "assistant"]
    if not (supervised := [number for number in replies if turns[number].get("weight") != 0]):
        raise UnusableRow("with no reply")
    return turns, supervised, marked


def _join_prefill(begun: Message, rest: Message, between: str) -> Message:
    """One turn of a reply that the prompt has begun."""
    if begun.get("tool_calls") or any(rest.get(field) for field in REASONING_FIELDS):
        raise UserError(
            "The prompt ends in the assistant's turn, which cannot be continued if it has a tool call or the "
            "completion has its own reasoning. End the prompt with a user or tool message."
        )
    content = (begun.get("content") or "") + between + (rest.get("content") or "")
    return {key: value for key, value in begun.items() if key != "weight"} | rest | {"content": content}


def adapt_arguments(turns: Messages, render: RenderFn) -> Messages:
    """Some templates take a call's arguments only as an object, and some only as JSON text."""
    calls = [call.get("function", call) for turn in turns for call in turn.get("tool_calls") or ()]
    if not calls:
        return turns
    texts = [call["arguments"] for call in calls if isinstance(call.get("arguments"), str)]
    try:
        rendered = render(turns, False)
    except UserError as error:
        others = convert_arguments(dict if texts else str, turns)
        try:
            render(others, False)
        except UserError:
            raise error from None
        return others
    intact = all(text in rendered and json.dumps(text, ensure_ascii=False) not in rendered for text in texts)
    return turns if intact else convert_arguments(dict, turns)
