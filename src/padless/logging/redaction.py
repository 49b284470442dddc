"""Keeping `${oc.env:NAME}` in that form where a setting's text ends up in a logged dialogue."""

import os
import re
from dataclasses import asdict, fields
from typing import Any

from padless.config import RunConfig
from padless.config.tree import KeyPath, get_nested, iter_leaves
from padless.data.columns import TEMPLATE_FIELD

# Settings that a model, an environment or a reward may quote. A recipe's own may be quoted too.
_QUOTABLE = frozenset({"system_prompt", "prompt_template", "template_kwargs", "env", "reward"})
_VARIABLE = re.compile(r"oc\.env:\s*(\w+)")
# A shorter value, such as "5" or "en", is in other text by chance. It is replaced only within its setting.
_SHORTEST_SECRET = 6


class Redaction:
    def __init__(self, cfg: RunConfig, stored: dict[str, Any]) -> None:
        """`stored` is the config with its interpolations unresolved."""
        resolved, self._as_stored = asdict(cfg), dict[str, str]()
        for key, written in iter_leaves(stored):
            if (value := get_nested(resolved, key)) == written or not _is_quotable(key):
                continue
            for name in _VARIABLE.findall(str(written)):
                self._add(os.environ.get(name, ""), f"${{oc.env:{name}}}")
            if isinstance(value, str) and isinstance(written, str):
                self._add(value, written)
                # A prompt template reaches the dialogue in pieces, around the row's own text.
                pieces = [TEMPLATE_FIELD.split(text)[::2] for text in (value, written)]
                for piece, written_piece in zip(*pieces) if len(pieces[0]) == len(pieces[1]) else ():
                    self._add(piece, written_piece)
        self._pattern = re.compile("|".join(map(re.escape, sorted(self._as_stored, key=len, reverse=True))))

    def __call__(self, value: Any) -> Any:
        """A copy of a JSON value. Without such settings, the value itself."""
        if not self._as_stored:
            return value
        if isinstance(value, str):
            return self._pattern.sub(lambda match: self._as_stored[match[0]], value)
        if isinstance(value, dict):
            return {key: self(item) for key, item in value.items()}
        return [self(item) for item in value] if isinstance(value, list | tuple) else value

    def _add(self, text: str, as_stored: str) -> None:
        if len(text) >= _SHORTEST_SECRET and text != as_stored:
            self._as_stored[text] = as_stored


def _is_quotable(key: KeyPath) -> bool:
    return not _QUOTABLE.isdisjoint(key) or key[0] not in {"loss", *(each.name for each in fields(RunConfig))}
