"""A prompt as text and as ids, kept side by side so that only new text is ever tokenised."""

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from padless.batch import Tokens
from padless.data.chat import Chat
from padless.data.markers import Markers, any_of
from padless.data.reasoning import tags_of


@dataclass(frozen=True, eq=False)
class PromptText:
    text: str = ""  # as the template renders it, where the ids have a reply as it was sampled
    ids: Tokens = field(default_factory=lambda: np.zeros(0, np.int32))
    cuts: tuple[tuple[int, int], ...] = ((0, 0),)  # characters and ids that stand for the same start


class Encoder:
    """Keeps control tokens in messages as text, by the stand-ins of `markers.py`."""

    def __init__(self, chat: Chat) -> None:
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
        tags -= set((tags_of(source) or ())[:2])
        self.markers = Markers(tags | chat.markers.stand_ins.keys(), chat.markers.backend)
        self._turn_marker = any_of(chat.markers.stand_ins)

    def hide_turns(self, value: Any) -> Any:
        """For the data's text and the model's, which may use tokens such as `<tool_call>`."""
        return self.markers.hide(value, self._turn_marker)

    def hide_all(self, value: Any) -> Any:
        """For an environment's text, which may not even close its own `<tool_response>`."""
        return self.markers.hide(value)

    def rendered(self, before: PromptText, text: str) -> PromptText:
        """`text`, with the ids of `before` for as long as the two agree."""
        agreed = bisect_left(before.cuts, True, key=lambda cut: not text.startswith(before.text[: cut[0]]))
        characters, count = before.cuts[agreed - 1]
        return self.extended(PromptText(text, before.ids[:count], before.cuts[:agreed]), text[characters:])

    def extended(self, start: PromptText, end: str) -> PromptText:
        """`start` has all of its text, and lacks the ids of that text's `end`."""
        pieces = [piece for piece in self.chat.split_turns(end) if piece]
        encoded = self._encode(pieces, start.ids)
        characters, count, cuts = len(start.text) - len(end), len(start.ids), []
        for piece, ids in zip(["", *pieces], [[], *encoded]):
            characters, count = characters + len(piece), count + len(ids)
            cuts.append((characters, count))
        tokens = np.concatenate([start.ids, *(np.array(ids, np.int32) for ids in encoded)])
        return PromptText(start.text, tokens, (*start.cuts, *cuts))

    def _encode(self, pieces: list[str], before: Tokens) -> list[list[int]]:
        if not (pieces and len(before)):
            return list(map(self._encode_one, pieces))
        # After a lead that is then removed, or the first piece would count as a text's start.
        lead = self.chat.end_of_turn if before[-1] in self.chat.stop_ids else self.chat.anchor
        skipped, first, *others = map(self._encode_one, [lead, lead + pieces[0], *pieces[1:]])
        return [first[len(skipped) :], *others]

    def _encode_one(self, text: str) -> list[int]:
        text = text.encode(errors="replace").decode()  # a tool's output may hold half of a character
        return self.markers.encode(text) if Markers.has_stand_in(text) else self.chat.encode([text])[0]
