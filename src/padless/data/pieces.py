"""Dialogues as text, cut where supervision starts and stops.

Few templates mark what the assistant wrote. So a reply is what the dialogue's text gains over the text that
generation would start from, and the two are tokenised apart, as they are in generation.
"""

import json
from typing import Any

from padless.batch import Kind, Messages
from padless.data.chat import Chat
from padless.data.dialogues import Dialogue
from padless.data.messages import with_arguments_as
from padless.data.rows import Unusable
from padless.errors import UserError

# One sequence: its prompt, then a reply, then by turns what comes before the next reply and that reply.
Pieces = list[str]


class Cutter:
    def __init__(self, chat: Chat, kind: Kind) -> None:
        self.chat = chat
        self.kind = kind
        self.render = chat.render

    def notes(self) -> list[str]:
        """For the run's summary, once every row is cut."""
        return []

    def cut(self, dialogue: Dialogue) -> list[Pieces]:
        replies = dialogue.replies[: {"prompts": 0, "replies": 1, "pairs": 2}[self.kind]]
        if dialogue.raw:
            prompt = self.chat.bos + dialogue.prompt[0]["content"]
            eos = self.chat.tokenizer.eos_token or self.chat.end_of_turn
            return [[prompt, self._unclosed(reply[0]["content"]) + eos] for reply in replies] or [[prompt]]
        if not replies:
            turns = self._renderable(dialogue.prompt, dialogue.tools)
            return [[self.render(turns, dialogue.tools, True)]]
        sides = [self._sequences(dialogue.prompt, reply, dialogue.tools) for reply in replies]
        if not all(sides):
            raise Unusable("with no reply")
        if self.kind == "pairs" and any(len(side) > 1 for side in sides):
            raise Unusable("whose sides run for several turns, which this chat template rewrites")
        return [sequence for side in sides for sequence in side]

    def _sequences(self, prompt: Messages, rest: Messages, tools: Any) -> list[Pieces]:
        """One sequence for as long as the template leaves the earlier turns as they were generated."""
        turns = self._renderable(prompt + rest, tools)
        sequences: list[Pieces] = []
        so_far = ""
        for number in range(len(prompt), len(turns)):
            turn = turns[number]
            if turn["role"] != "assistant":
                continue
            if turn["content"].rstrip().endswith(self.chat.stop_texts):
                turn = turns[number] = turn | {"content": self._unclosed(turn["content"])}
            if turn.get("weight") == 0:
                continue
            before = self.render(turns[:number], tools, True)
            reply = self._reply(before, self.render(turns[: number + 1], tools, False), turn)
            if sequences and before.startswith(so_far):
                sequences[-1] += [before[len(so_far) :], reply]
            else:
                sequences.append([before, reply])
            so_far = before + reply
        return sequences

    def _reply(self, prompt: str, finished: str, turn: dict[str, Any]) -> str:
        """What a model would have to generate after `prompt`, up to and with one terminator."""
        chat = self.chat
        shared = prompt.removesuffix(chat.opener)
        if finished.startswith(prompt):
            reply = finished[len(prompt) :]
        elif finished.startswith(shared) and turn["content"].strip() in finished[len(shared) :]:
            reply = finished[len(shared) :]
        else:  # the template rewrites even the last turn, or the prompt once it is answered
            reply = turn["content"].removeprefix(chat.opener) + chat.closer
        for call in turn.get("tool_calls", ()):
            if str(call["function"]["name"]) not in reply:
                raise UserError(
                    "The chat template leaves out tool calls. Give another with data.chat_template."
                )
        if reply.endswith(chat.closer + chat.trailer):
            return reply.removesuffix(chat.trailer)
        reply = reply.removesuffix(chat.trailer)
        return reply.rstrip() if reply.rstrip().endswith(chat.stop_texts) else reply + chat.end_of_turn

    def _unclosed(self, content: str) -> str:
        """Data that was prepared for other trainers often has its own terminator."""
        while ends := [stop for stop in self.chat.stop_texts if content.rstrip().endswith(stop)]:
            content = content.rstrip().removesuffix(ends[0])
        return content

    def _renderable(self, turns: Messages, tools: Any) -> Messages:
        """Some templates take a call's arguments only as an object, and some only as JSON text."""
        if not any("tool_calls" in turn for turn in turns):
            return turns
        arguments = [call["function"]["arguments"] for turn in turns for call in turn.get("tool_calls", ())]
        texts = [text for text in arguments if isinstance(text, str)]
        try:
            rendered = self.chat.render(turns, tools)
        except UserError:
            return with_arguments_as(dict if texts else str, turns)
        intact = all(
            text in rendered and json.dumps(text, ensure_ascii=False) not in rendered for text in texts
        )
        return turns if intact else with_arguments_as(dict, turns)
