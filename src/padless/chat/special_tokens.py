"""Tokenise a special token inside a message's text as plain text, so that it cannot fake a chat turn.

1. Before the chat template runs, each special token in a message is replaced by a unique placeholder.
2. In the rendered text, placeholders and special tokens are swapped. The message has its own spelling back,
   and the special tokens that the template wrote have become placeholders.
3. A copy of the tokenizer, which knows those tokens only by their placeholders, encodes the text.
"""

import json
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any
from uuid import uuid4

from padless.errors import UserError

# Hex digits, which occur in no data and survive any escaping that a template does.
_PLACEHOLDER_PREFIX = uuid4().hex


def compile_any(texts: Iterable[str]) -> re.Pattern[str]:
    """Compile a regex that matches any of the texts, preferring the longest as a tokenizer does."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def has_placeholder(text: str) -> bool:
    return _PLACEHOLDER_PREFIX in text


class SpecialTokenEscaper:
    """Keeps the given special tokens as plain text where they occur inside messages.

    `backend` is the fast tokenizer's backend, or None. Methods that take a `value` accept a string, or
    nested lists and dicts of strings such as messages and tool schemas.
    """

    def __init__(self, tokens: Iterable[str], backend: Any) -> None:
        self.backend = backend
        self.placeholders = {token: f"{_PLACEHOLDER_PREFIX}x{n}x" for n, token in enumerate(sorted(tokens))}
        self._swaps = self.placeholders | {new: token for token, new in self.placeholders.items()}
        self._token_pattern, self._swap_pattern = compile_any(self.placeholders), compile_any(self._swaps)

    def occurs_in(self, value: Any) -> bool:
        """Return whether any string in `value` spells out one of the special tokens."""
        if isinstance(value, str):
            return self._token_pattern.search(value) is not None
        if isinstance(value, dict):
            value = [*value, *value.values()]
        return isinstance(value, list) and any(map(self.occurs_in, value))

    def swap(self, value: Any) -> Any:
        """Swap special tokens and their placeholders (unique stand-in strings) in all strings of `value`."""
        return self._replace(value, self._swap_pattern)

    def escape(self, value: Any, only: re.Pattern[str] | None = None) -> Any:
        """Replace special tokens by unique placeholder strings: all tokens, or those that `only` matches."""
        return self._replace(value, only or self._token_pattern)

    def unescape(self, text: str) -> str:
        """Undo `escape`: turn each placeholder string back into the special token that it stands for."""
        return self._replace(text, compile_any(self.placeholders.values())) if has_placeholder(text) else text

    def _replace(self, value: Any, pattern: re.Pattern[str]) -> Any:
        if isinstance(value, str):
            return pattern.sub(lambda match: self._swaps[match[0]], value)
        if isinstance(value, dict):
            return {self._replace(key, pattern): self._replace(item, pattern) for key, item in value.items()}
        return [self._replace(item, pattern) for item in value] if isinstance(value, list | tuple) else value

    def encode(self, text: str) -> list[int]:
        """Tokenise rendered text. A special token that `escape` replaced is encoded as ordinary text."""
        if self.backend is not None:
            tokenizer, original_ids, special_ids = self._placeholder_tokenizer
            ids = tokenizer.encode(self.swap(text), add_special_tokens=False).ids
            # Fail if a special token's id appears anyway, as it can if a Unigram base vocabulary contains it.
            if special_ids.isdisjoint(token for token in ids if token not in original_ids):
                return [original_ids.get(token, token) for token in ids]
        token = next(token for token, placeholder in self.placeholders.items() if placeholder in text)
        raise UserError(
            f"A message contains the special token {token}, which this tokenizer cannot keep as text. "
            "Remove it from the message."
        )

    @cached_property
    def _placeholder_tokenizer(self) -> tuple[Any, dict[int, int], set[int]]:
        """A copy of the fast tokenizer in which each special token is renamed to its placeholder string.

        The copy therefore splits a literal `<|im_end|>` into ordinary tokens. The value is (the copy, a map
        from its added tokens' ids to the original ids, the special tokens' ids).
        """
        state = json.loads(self.backend.to_str())
        for token in state["added_tokens"]:
            token["content"] = self.placeholders.get(token["content"], token["content"])
        tokenizer = type(self.backend).from_str(json.dumps(state))
        original_ids = {tokenizer.token_to_id(t["content"]): t["id"] for t in state["added_tokens"]}
        return tokenizer, original_ids, set(map(self.backend.token_to_id, self.placeholders))
