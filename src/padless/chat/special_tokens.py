"""Tokens that mark turns, kept as text where a message spells one out, so that text cannot forge a turn.

In a message, each is swapped for a stand-in before the template sees it. The rendered text is swapped again,
which gives the message its own spelling back and turns the template's markers into stand-ins. A twin of the
tokenizer, which knows the markers only by their stand-ins, then encodes it.
"""

import json
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any
from uuid import uuid4

from padless.errors import UserError

# In no text, and left as it is by the escaping that templates do.
_PLACEHOLDER_PREFIX = uuid4().hex


def compile_any(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of them, as a tokenizer does."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class SpecialTokenEscaper:
    def __init__(self, texts: Iterable[str], backend: Any) -> None:
        self.backend = backend
        self.stand_ins = {
            text: f"{_PLACEHOLDER_PREFIX}x{number}x" for number, text in enumerate(sorted(texts))
        }
        self._swaps = self.stand_ins | {stand_in: text for text, stand_in in self.stand_ins.items()}
        self._marker, self._either = compile_any(self.stand_ins), compile_any(self._swaps)

    def are_in(self, value: Any) -> bool:
        """In any text of a message, a schema or a list of them."""
        if isinstance(value, str):
            return self._marker.search(value) is not None
        if isinstance(value, dict):
            value = [*value, *value.values()]
        return isinstance(value, list) and any(map(self.are_in, value))

    def swap(self, value: Any) -> Any:
        return self._replace(value, self._either)

    def escape(self, value: Any, only: re.Pattern[str] | None = None) -> Any:
        """Markers become stand-ins, and stand-ins stay."""
        return self._replace(value, only or self._marker)

    def reveal(self, text: str) -> str:
        return (
            self._replace(text, compile_any(self.stand_ins.values())) if self.has_placeholder(text) else text
        )

    def _replace(self, value: Any, pattern: re.Pattern[str]) -> Any:
        if isinstance(value, str):
            return pattern.sub(lambda match: self._swaps[match[0]], value)
        if isinstance(value, dict):
            return {self._replace(key, pattern): self._replace(item, pattern) for key, item in value.items()}
        return [self._replace(item, pattern) for item in value] if isinstance(value, list | tuple) else value

    @staticmethod
    def has_placeholder(text: str) -> bool:
        return _PLACEHOLDER_PREFIX in text

    def encode(self, text: str) -> list[int]:
        """Rendered text that has stand-ins."""
        if self.backend is not None:
            twin, own_ids, marker_ids = self._twin
            ids = twin.encode(self.swap(text), add_special_tokens=False).ids
            # A Unigram model can hold a marker as a piece of its own.
            if marker_ids.isdisjoint(token for token in ids if token not in own_ids):
                return [own_ids.get(token, token) for token in ids]
        spelt = next(marker for marker, stand_in in self.stand_ins.items() if stand_in in text)
        raise UserError(f"A message holds {spelt}, which this tokenizer cannot keep as text. Remove it.")

    @cached_property
    def _twin(self) -> tuple[Any, dict[int, int], set[int]]:
        state = json.loads(self.backend.to_str())
        for token in state["added_tokens"]:
            token["content"] = self.stand_ins.get(token["content"], token["content"])
        twin = type(self.backend).from_str(json.dumps(state))
        own_ids = {twin.token_to_id(token["content"]): token["id"] for token in state["added_tokens"]}
        return twin, own_ids, set(map(self.backend.token_to_id, self.stand_ins))
