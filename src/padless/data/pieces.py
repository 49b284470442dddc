"""Dialogues as text, cut where supervision starts and stops.

The pieces are tokenised apart, as a prompt and its reply are in generation.
"""

import json
from typing import Any

from padless.batch import Kind, Messages
from padless.config import DataConfig
from padless.data.chat import Chat
from padless.data.messages import with_arguments_as
from padless.data.omissions import Omissions
from padless.data.reasoning import FIELDS
from padless.data.rows import Unusable, listing
from padless.data.targets import PLACE, Render, Targets, Turn
from padless.data.turns import Dialogue
from padless.errors import UserError

# One sequence: its prompt, then a reply, then by turns what comes before the next reply and that reply.
Pieces = list[str]


class Cutter:
    def __init__(self, data: DataConfig, chat: Chat, kind: Kind, whole: bool = False) -> None:
        """With `whole`, each side is one piece: the dialogue as `apply_chat_template` writes it."""
        self.chat, self.whole = chat, whole
        self.sides = {"prompts": 0, "replies": 1, "pairs": 2, "labelled": 2}[kind]
        self.targets = Targets(chat)
        self.omissions = Omissions(chat.template, data)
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
            notes.append(f"the chat template does not read the rows' {listing(unread)}")
        return notes

    def cut(self, dialogue: Dialogue) -> list[Pieces]:
        replies = dialogue.replies[: self.sides]
        if dialogue.raw:
            cuts = self._raw(dialogue.prompt[0]["content"], [reply[0]["content"] for reply in replies])
            return [["".join(pieces)] for pieces in cuts] if self.whole else cuts
        sides = [self.unclosed(dialogue.prompt + reply) for reply in replies or [[]]]
        tools, kwargs = dialogue.tools, dialogue.template_kwargs
        self.kwargs_given.update(kwargs)
        if self._spells_marker(sides, tools, kwargs):
            self.rows_with_markers += 1
            sides, tools, kwargs = self.chat.markers.swap([sides, tools, kwargs])

        def render(turns: Messages, generate: bool) -> str:
            return self.chat.render(turns, tools, generate, kwargs)

        sides = [with_readable_arguments(turns, render) for turns in sides]
        if not replies:
            self.omissions.check(sides[0], not dialogue.continues, tools, kwargs)
            return [[self.begun(sides[0], render) if dialogue.continues else render(sides[0], True)]]
        cuts = []
        for turns, reply in zip(sides, replies):
            turns, supervised, marked = _supervised(turns, len(dialogue.prompt), dialogue.continues)
            self.omissions.check(turns[: supervised[-1] + 1], False, tools, kwargs)
            if self.whole:
                cuts.append([render(turns, False)])
                continue
            sequences = self._sequences(turns, supervised, marked, render)
            if self.sides == 2 and len(sequences) > 1:
                raise Unusable("with several turns in one reply, which this chat template rewrites")
            if self.chat.is_plain:
                self._keep_terminator(sequences[-1], reply[supervised[-1] - len(turns)])
            cuts += sequences
        return cuts

    def _raw(self, prompt: str, replies: list[str]) -> list[Pieces]:
        """Running text stays as it is, and gains the BOS and the EOS that it lacks."""
        chat = self.chat
        eos = chat.tokenizer.eos_token or chat.end_of_turn
        texts = [reply if prompt else reply.removeprefix(chat.bos) for reply in replies]
        texts = [text if text.rstrip().endswith(chat.stop_texts) else text + eos for text in texts]
        prompt = chat.bos + prompt.removeprefix(chat.bos)
        return [[prompt, text] for text in texts] or [[prompt]]

    def _sequences(
        self, turns: Messages, supervised: list[int], marked: Turn | None, render: Render
    ) -> list[Pieces]:
        """One sequence for as long as the template leaves the earlier turns as they were generated.

        `marked` stands for the first reply if the prompt has begun it, with PLACE where it goes on.
        """
        sequences: list[Pieces] = []
        so_far = ""
        for number in supervised:
            history, turn = turns[:number], marked or turns[number]
            calls = bool(turn.get("tool_calls")) or (
                number + 1 < len(turns) and turns[number + 1]["role"] == "tool"
            )
            prompt = render(history, True)
            target = self.targets.of(turn, history, prompt, render, calls)
            if marked:
                begun, _, target = target.partition(PLACE)
                prompt, marked = prompt + begun, None
            if sequences and prompt.startswith(so_far):
                sequences[-1] += [prompt[len(so_far) :], target]
            else:
                sequences.append([prompt, target])
            so_far = prompt + target
        return sequences

    def begun(self, turns: Messages, render: Render) -> str:
        """The prompt whose last turn generation goes on with."""
        tags, content = self.targets.tags, turns[-1].get("content") or ""
        reasons = tags and content.lstrip().startswith(tags.opener) and tags.closer not in content
        rest = {"role": "assistant", "content": f"{tags.closer}." if tags and reasons else ""}
        return self._sequences(turns, [len(turns) - 1], _joined(turns[-1], rest, PLACE), render)[0][0]

    def _spells_marker(self, sides: list[Messages], tools: Any, kwargs: dict[str, Any]) -> bool:
        are_in = self.chat.markers.are_in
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

    def _keep_terminator(self, pieces: Pieces, reply: Turn) -> None:
        """Without a template, text that is already formatted ends as it was written."""
        written = (reply.get("content") or "").rstrip()
        for terminator in filter(written.endswith, self.chat.terminators):
            pieces[-1] = pieces[-1].removesuffix(self.chat.end_of_turn) + terminator


def _supervised(turns: Messages, start: int, continues: bool) -> tuple[Messages, list[int], Turn | None]:
    """The turns with a begun reply as one, which of them are learnt, and that reply with its PLACE."""
    marked = None
    if continues and start < len(turns) and turns[start]["role"] == "assistant":
        start -= 1
        begun, rest = turns[start : start + 2]
        turns = [*turns[:start], _joined(begun, rest, ""), *turns[start + 2 :]]
        marked = _joined(begun, rest, PLACE) if rest.get("weight") != 0 else None
    replies = [number for number in range(start, len(turns)) if turns[number]["role"] == "assistant"]
    if not (supervised := [number for number in replies if turns[number].get("weight") != 0]):
        raise Unusable("with no reply")
    return turns, supervised, marked


def _joined(begun: Turn, rest: Turn, between: str) -> Turn:
    """One turn of a reply that the prompt has begun."""
    if begun.get("tool_calls") or any(rest.get(field) for field in FIELDS):
        raise UserError(
            "The prompt ends in the assistant's turn, which cannot be continued if it has a tool call or the "
            "completion has its own reasoning. End the prompt with a user or tool message."
        )
    content = (begun.get("content") or "") + between + (rest.get("content") or "")
    return {key: value for key, value in begun.items() if key != "weight"} | rest | {"content": content}


def with_readable_arguments(turns: Messages, render: Render) -> Messages:
    """Some templates take a call's arguments only as an object, and some only as JSON text."""
    calls = [call.get("function", call) for turn in turns for call in turn.get("tool_calls") or ()]
    if not calls:
        return turns
    texts = [call["arguments"] for call in calls if isinstance(call.get("arguments"), str)]
    try:
        rendered = render(turns, False)
    except UserError as error:
        others = with_arguments_as(dict if texts else str, turns)
        try:
            render(others, False)
        except UserError:
            raise error from None
        return others
    intact = all(text in rendered and json.dumps(text, ensure_ascii=False) not in rendered for text in texts)
    return turns if intact else with_arguments_as(dict, turns)
