"""MERGED: write this module's docstring."""

import ast
import json
import math
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from padless.errors import UserError


class VerbatimFloat(float):
    """A JSON number that prints as it was written: `1.50`, not `1.5`."""

    text: str

    def __new__(cls, text: str) -> "VerbatimFloat":
        number = super().__new__(cls, text)
        number.text = str(text)
        return number

    def __str__(self) -> str:
        return self.text


@lru_cache(maxsize=4096)
def normalise_name(column: str) -> str:
    """A column's name without its case and spacing: ` Ground Truth` is `ground_truth`."""
    return re.sub(r"[\s_-]+", "_", column.strip().casefold())


def format_names(names: Iterable[str], most: int = 12) -> str:
    shown = [name if len(name) <= 40 else name[:40] + "..." for name in names]
    return ", ".join(shown[:most] + ["..."] * (len(shown) > most)) or "none"


def format_ignore_override(ignored: Iterable[str], *names: str) -> str:
    """The override that ignores these names too. It replaces the list, so it repeats what is there."""
    return f"data.ignore_columns=[{','.join(sorted({*ignored, *names}))}]"


# MERGED: Lists, objects and flags that were saved as text: as JSON, or as pandas prints Python's values.

ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
    "system": "system",
    "developer": "developer",
}
CONTENT_FIELDS = frozenset({"content", "value", "tool_calls", "function_call", "refusal"})
MAX_PYTHON_SYNTAX = 200_000  # characters outside strings; Python's parser takes up to a kilobyte for each
_FLAGS: dict[str | float, bool] = {
    **dict.fromkeys(("true", "yes", "good", 1), True),
    **dict.fromkeys(("false", "no", "bad", 0, -1), False),
}
# Outside strings, NumPy prints a gap for a list's comma, and an inner list as `array([], dtype=object)`.
_NUMPY_SYNTAX = re.compile(
    r"""(?P<string>'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?)|(?P<gap>(?<=\})\s++(?=\{))"""
    r"|\barray(?=\()|,\s*+dtype=object(?=\))"
)
_MESSAGE_LIST_START = re.compile(r"""\s*\[\s*\{\s*["']""")
_ROLE_FIELD = re.compile(
    rf"""["'](?:role|from)["']\s*:\s*["']\s*(?:{"|".join(ROLES)})\s*["']""", re.IGNORECASE
)
_CONTENT_FIELD = re.compile(r"""["'](?:content|value)["']\s*:""")


def is_null(value: Any) -> bool:
    """pandas writes NaN for a value that is missing."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def parse_flag(value: Any) -> bool | None:
    """A word, or 1, 0 or -1 in any spelling."""
    text = str(value).strip().lower().replace("\N{MINUS SIGN}", "-").removesuffix(",0")
    with suppress(ValueError):
        return _FLAGS[text] if text in _FLAGS else _FLAGS.get(float(text))
    return None


def parse_literal(text: str) -> Any:
    """None if the text spells no value."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if len(text) > MAX_PYTHON_SYNTAX and len(_NUMPY_SYNTAX.sub("s", text)) > MAX_PYTHON_SYNTAX:
        return None
    text = _NUMPY_SYNTAX.sub(lambda match: match["string"] or "," * bool(match["gap"]), text.strip())
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the text's escapes
        return json.loads(json.dumps(ast.literal_eval(text)))
    return None


def parse_structured(value: Any, column: str) -> Any:
    """Tables, and some data sets, hold lists as text."""
    if not isinstance(value, str):
        return value
    if (spelt := parse_literal(value) if value.strip() else None) is None and value.strip() not in (
        "",
        "null",
    ):
        raise UserError(
            f"{column} must be a list or an object, or one written as JSON. To leave a column out, name it "
            "in data.ignore_columns."
        )
    return spelt


def parse_messages(text: str) -> list[dict[str, Any]] | None:
    """The list of messages that the text spells, if any. Other JSON, even one message, is someone's text."""
    if not (_MESSAGE_LIST_START.match(text) and _ROLE_FIELD.search(text)):
        return None
    if not isinstance(turns := parse_literal(text), list):
        return None
    if all(isinstance(t, dict) and t.keys() & {"role", "from"} and t.keys() & CONTENT_FIELDS for t in turns):
        return (
            turns
            if any(str(t.get("role") or t.get("from")).strip().lower() in ROLES for t in turns)
            else None
        )
    return None


def parse_messages_strict(text: str, column: str) -> list[dict[str, Any]] | None:
    """Like `parse_messages`, but a list of messages that is damaged does not pass as text."""
    if not _MESSAGE_LIST_START.match(text):
        return None
    if turns := parse_messages(text):
        return turns
    is_list = text.rstrip().endswith("]") or "}]" not in text
    if is_list and _ROLE_FIELD.search(text) and _CONTENT_FIELD.search(text) and parse_literal(text) is None:
        raise UserError(
            f"{column} looks like messages but is neither JSON nor a Python list: it may be cut short. "
            "Save the data as JSONL. If it is meant as text, make it a message's content."
        )
    return None


def to_plain_floats(value: Any) -> Any:
    """As `json.loads` gives it, so that a template prints the numbers as it would elsewhere."""
    if isinstance(value, dict):
        return {key: to_plain_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [to_plain_floats(item) for item in value]
    return float(value) if isinstance(value, VerbatimFloat) else value
