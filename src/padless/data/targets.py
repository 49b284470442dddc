"""A reply's target: what a model would have to generate after the prompt that its template renders.

Few templates mark what the assistant wrote, so the target is what the dialogue's text gains over that prompt,
up to the first token that stops generation. It is never guessed: all of the reply is in it, or the run stops.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any
from uuid import uuid4

from padless.batch import Messages
from padless.data.chat import Chat, common_start
from padless.data.markers import any_of
from padless.data.reasoning import FIELDS, Parts, parts_of, tags_of
from padless.data.template import ANOTHER
from padless.errors import UserError

Render = Callable[[Messages, bool], str]  # turns, and whether to ask for a reply
Turn = dict[str, Any]

# Put into a turn's content, to find that place in the rendered text.
PLACE = uuid4().hex
_SWITCH = "+data.template_kwargs.enable_thinking=true"


class Targets:
    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        self.refusal = chat.template.refusal
        self.tags = tags_of(chat.template.source)
        self._terminator = any_of(chat.terminators)

    def of(self, turn: Turn, history: Messages, prompt: str, render: Render, calls: bool) -> str:
        """`prompt` is `history`, rendered for generation. With `calls`, a tool speaks next."""
        parts = parts_of(turn, self.tags)
        if parts.reasoning.strip() and self.tags and prompt.rstrip().endswith(self.tags.closer):
            raise self.refusal(
                "closes the reasoning in its prompt, and this reply has some",
                f"Turn its thinking on, which for most templates is {_SWITCH}.",
            )

        def target(form: Turn, block: str = "") -> str:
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

    def _other_forms(self, turn: Turn, parts: Parts) -> Iterator[tuple[Turn, str]]:
        """The reasoning in each place that a template may read it from, then before the rendered answer."""
        if parts.reasoning or parts.block:
            answer = {key: value for key, value in turn.items() if key not in FIELDS}
            answer["content"] = parts.answer
            if reasoning := parts.reasoning.strip():
                yield answer | dict.fromkeys(FIELDS, reasoning), ""
            if self.tags:  # some templates strip it even from the last reply
                yield answer, (parts.block or self.tags.around(reasoning)) if reasoning else ""

    def _written(self, turn: Turn, history: Messages, prompt: str, render: Render) -> str:
        """The template's text for `turn`, from where it parts from the prompt."""
        finished = render([*history, turn], False)
        if finished.startswith(prompt):
            return finished[len(prompt) :]
        opener = self.chat.opener
        shared = prompt.removesuffix(opener)
        if not finished.startswith(shared):
            # Answering rewrote the history, so the two are compared from the end of its last turn.
            marked = [*history[:-1], history[-1] | {"content": (history[-1].get("content") or "") + PLACE}]
            _, found, prompt = render(marked, True).rpartition(PLACE)
            _, found_again, finished = render([*marked, turn], False).rpartition(PLACE)
            if not (found and found_again):
                raise self.refusal("rewrites the turn before a reply, so the reply's start cannot be found")
            shared = prompt if finished.startswith(prompt) else common_start(prompt, finished)
            opener = prompt[len(shared) :]
        written = finished[len(shared) :]
        if not opener.strip() or (self.tags and self._is_empty_block(opener)):
            return written
        # Anything else that the prompt alone has must come right before the content, which closes its tags.
        head = render([*history, turn | {"content": PLACE}], False).partition(PLACE)[0]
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

    def _check(self, text: str, prompt: str, turn: Turn, parts: Parts) -> None:
        if not _in_order(text, (parts.reasoning, parts.answer)):
            if parts.reasoning and _in_order(text, (parts.answer,)):
                remedy = f"{ANOTHER} Or write the reasoning into the content, or remove it."
                raise self.refusal("leaves out a reply's reasoning", remedy)
            beside = " where it also calls a tool" if turn.get("tool_calls") else ""
            raise self.refusal(f"leaves out some of a reply's content{beside}")
        if calls := turn.get("tool_calls"):
            functions = [call.get("function", call) for call in calls]
            if not _in_order(text, (str(function["name"]) for function in functions)):
                raise self.refusal("leaves out tool calls")
            if not _has_words(text, [_parsed(function.get("arguments")) for function in functions]):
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


def _in_order(text: str, parts: Iterable[str]) -> bool:
    """Whether `text` has the parts one after another. Templates may change their white space."""
    position = 0
    for part in parts:
        for word in (part,) if text.find(part, position) >= 0 else part.split():
            position = text.find(word, position)
            if position < 0:
                return False
            position += len(word)
    return True


def _parsed(arguments: Any) -> Any:
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(arguments)
    return arguments


def _has_words(text: str, value: Any) -> bool:
    """Templates quote, escape and sort arguments in many ways, none of which changes an ASCII word."""
    position = 0
    for word in _words(value):
        if (position := text.find(word, position)) < 0 and (position := text.find(word)) < 0:
            return False
    return True


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [item for pair in value.items() if pair[1] is not None for item in pair]
    if isinstance(value, list):
        for item in value:
            yield from _words(item)
    elif type(value) in (str, int):
        yield from re.findall("[A-Za-z0-9]+", str(value))
