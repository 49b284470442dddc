"""Keeps the values of environment variables, which may be secrets, out of logged samples."""

import os
import re
from dataclasses import asdict, fields
from typing import Any

from padless.config import RunConfig
from padless.config.tree import KeyPath, get_nested, iter_leaves
from padless.data.columns import TEMPLATE_FIELD

# Config keys whose text a model, an environment or a reward may repeat. A recipe's own keys count too.
_QUOTABLE = frozenset({"system_prompt", "prompt_template", "template_kwargs", "env", "reward"})
_VARIABLE = re.compile(r"oc\.env:\s*(\w+)")
# A shorter value, such as "5" or "en", occurs by chance. It is replaced only within its setting's full text.
_SHORTEST_SECRET = 6


class Redaction:
    """Replaces spec value that a setting took from `${oc.env:NAME}` by that interpolation."""

    def __init__(self, cfg: RunConfig, stored: dict[str, Any]) -> None:
        """`stored` is the config with its interpolations unresolved."""
        resolved, self._replacements = asdict(cfg), dict[str, str]()
        for key, written in iter_leaves(stored):
            if (value := get_nested(resolved, key)) == written or not _is_quotable(key):
                continue
            for name in _VARIABLE.findall(str(written)):
                self._add(os.environ.get(name, ""), f"${{oc.env:{name}}}")
            if isinstance(value, str) and isinstance(written, str):
                self._add(value, written)
                # A prompt template reaches the dialogue in pieces, around the row's own text.
                pieces, written_pieces = (TEMPLATE_FIELD.split(text)[::2] for text in (value, written))
                if len(pieces) == len(written_pieces):
                    for piece, written_piece in zip(pieces, written_pieces):
                        self._add(piece, written_piece)
        self._pattern = re.compile(
            "|".join(map(re.escape, sorted(self._replacements, key=len, reverse=True)))
        )

    def __call__(self, value: Any) -> Any:
        """Return a redacted copy of a JSON value, or the value itself if there is nothing to redact."""
        if not self._replacements:
            return value
        if isinstance(value, str):
            return self._pattern.sub(lambda match: self._replacements[match[0]], value)
        if isinstance(value, dict):
            return {key: self(item) for key, item in value.items()}
        return [self(item) for item in value] if isinstance(value, list | tuple) else value

    def _add(self, text: str, replacement: str) -> None:
        if len(text) >= _SHORTEST_SECRET and text != replacement:
            self._replacements[text] = replacement


def _is_quotable(key: KeyPath) -> bool:
    return not _QUOTABLE.isdisjoint(key) or key[0] not in {"loss", *(spec.name for spec in fields(RunConfig))}
