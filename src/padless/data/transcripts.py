"""How a run's episodes start: a row's dialogue, the environment's tools and what its reset said."""

import json
from collections import OrderedDict
from typing import Any

from padless.batch import Example, Messages
from padless.config import DataConfig
from padless.data.chat import Chat
from padless.data.pieces import Cutter, with_readable_arguments
from padless.data.prompt_text import Encoder, PromptText
from padless.data.reply_format import ReplyFormat
from padless.data.rows import ignoring
from padless.data.transcript import Codec, Start, Transcript
from padless.data.turns import Dialogue, is_blank, one_turn
from padless.errors import UserError

_STARTS_KEPT = 256  # groups whose environments may be starting at one time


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
        form = ReplyFormat(chat, bool(tools))
        self._codec = Codec(chat, form, form.parser(self.tools, response_template), Encoder(chat), list(stop))
        self._cutter = Cutter(data, chat, "prompts")
        self._starts: OrderedDict[str, Start] = OrderedDict()
        if tools:  # a schema that the template cannot write stops the run now
            chat.render(one_turn("user", "?"), self._codec.encoder.hide_all(tools), True)

    def start(self, example: Example, opening: str | None) -> Transcript:
        """`opening` is what the environment's `reset` returned."""
        key = json.dumps([example.dialogue or example.prompt, opening], default=str)
        if key not in self._starts:
            self._starts[key] = self._start(_dialogue(example), opening or "")
            if len(self._starts) > _STARTS_KEPT:
                self._starts.popitem(last=False)
        return Transcript(self._codec, self._starts[key])

    def _start(self, dialogue: Dialogue, opening: str) -> Start:
        self._check(dialogue, opening)
        encoder = self._codec.encoder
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
        return Start(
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
