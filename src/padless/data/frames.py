"""A short cut past Jinja, which would take most of the time to load a large data set.

Most templates put fixed text around each message. Once that has held for the first dialogues with some order
of roles, later ones are filled into the same frame. Text that the template might react to is still rendered
in full, and so is a regular sample of the rest, as a check.
"""

from dataclasses import dataclass
from typing import Any

from padless.batch import Messages
from padless.data.chat import Chat
from padless.data.template_reading import risky_text
from padless.errors import UserError

TRIAL_RENDERS = 200
CHECK_EVERY = 100
MAX_FRAMES = 256
# Any escaping, change of case, folding of spaces or shortening would alter this.
_STAND_IN = 'Stand-in  "é" <&\'\\>\r\n\n\t' + "x" * 20_000 + "."


class FrameMismatch(Exception):
    """The template depends on the text after all, so dialogues that were filled in may be wrong."""


@dataclass(slots=True)
class _Frame:
    around: list[str] | None  # the text before, between and after the contents; None if there is no such text
    uses: int = 0


class Frames:
    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        self.frames: dict[tuple[Any, ...], _Frame] = {}
        self.is_risky = risky_text(chat.template).search

    def render(self, messages: Messages, tools: Any = None, generate: bool = False) -> str:
        frame = None if tools else self._frame(messages, generate)
        if frame is None or frame.around is None:
            return self.chat.render(messages, tools, generate)
        text = frame.around[0]
        for message, after in zip(messages, frame.around[1:]):
            text += message["content"] + after
        frame.uses += 1
        if frame.uses <= TRIAL_RENDERS or frame.uses % CHECK_EVERY == 0:
            rendered = self.chat.render(messages, None, generate)
            if rendered != text and frame.uses > TRIAL_RENDERS:
                raise FrameMismatch
            if rendered != text:
                frame.around = None
            return rendered
        return text

    def _frame(self, messages: Messages, generate: bool) -> _Frame | None:
        key: tuple[Any, ...] = (generate,)
        for message in messages:
            content = message["content"]
            if len(message) > 2 or not 0 < len(content) < len(_STAND_IN) or self.is_risky(content):
                return None
            # Templates often trim, so text with space at an end has frames, and trials, of its own.
            key += (message["role"], content[0] * content[0].isspace(), content[-1] * content[-1].isspace())
        if key not in self.frames and len(self.frames) < MAX_FRAMES:
            self.frames[key] = _Frame(self._around(messages, generate))
        return self.frames.get(key)

    def _around(self, messages: Messages, generate: bool) -> list[str] | None:
        try:
            text = self.chat.render([turn | {"content": _STAND_IN} for turn in messages], None, generate)
        except UserError:
            return None
        around = text.split(_STAND_IN)
        return around if len(around) == len(messages) + 1 else None
