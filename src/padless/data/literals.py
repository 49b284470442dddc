"""Lists, objects and flags that were saved as text: as JSON, or as pandas prints Python's values."""

import ast
import json
import math
import re
import warnings
from contextlib import suppress
from typing import Any

from padless.data.rows import Row, Written
from padless.errors import UserError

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
_EMPTY_CELLS = ("", "nan", "na", "n/a", "#n/a", "<na>", "null", "none")  # as pandas, R and Excel write one
# Outside strings, NumPy prints a gap for a list's comma, and an inner list as `array([], dtype=object)`.
_NUMPY = re.compile(
    r"""(?P<string>'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?)|(?P<gap>(?<=\})\s++(?=\{))"""
    r"|\barray(?=\()|,\s*+dtype=object(?=\))"
)
_OPENING = re.compile(r"""\s*\[\s*\{\s*["']""")
_SPEAKER = re.compile(rf"""["'](?:role|from)["']\s*:\s*["']\s*(?:{"|".join(ROLES)})\s*["']""", re.IGNORECASE)
_CONTENT = re.compile(r"""["'](?:content|value)["']\s*:""")


def is_null(value: Any) -> bool:
    """pandas writes NaN for a value that is missing."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_flag(value: Any) -> bool | None:
    """A word, or 1, 0 or -1 in any spelling."""
    text = str(value).strip().lower().replace("\N{MINUS SIGN}", "-").removesuffix(",0")
    with suppress(ValueError):
        return _FLAGS[text] if text in _FLAGS else _FLAGS.get(float(text))
    return None


def label_of(row: Row, key: str) -> bool:
    if (label := as_flag(row[key])) is None:
        raise UserError(f"{key} must be true or false, not {str(row[key])[:40]!r}.")
    return label


def margin_of(row: Row, key: str) -> float:
    """An empty cell asks for none."""
    if (text := str(row[key]).strip().lower()) in _EMPTY_CELLS:
        return 0.0
    with suppress(ValueError):
        if math.isfinite(margin := float(text)):
            return margin
    raise UserError(f"{key} must be a number such as 0.5, not {str(row[key])[:40]!r}.")


def parsed(text: str) -> Any:
    """None if the text spells no value."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if len(text) > MAX_PYTHON_SYNTAX and len(_NUMPY.sub("s", text)) > MAX_PYTHON_SYNTAX:
        return None
    text = _NUMPY.sub(lambda match: match["string"] or "," * bool(match["gap"]), text.strip())
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the text's escapes
        return json.loads(json.dumps(ast.literal_eval(text)))
    return None


def from_json(value: Any, column: str) -> Any:
    """Tables, and some data sets, hold lists as text."""
    if not isinstance(value, str):
        return value
    if (spelt := parsed(value) if value.strip() else None) is None and value.strip() not in ("", "null"):
        raise UserError(
            f"{column} must be a list or an object, or one written as JSON. To leave a column out, name it "
            "in data.ignore_columns."
        )
    return spelt


def written_turns(text: str) -> list[dict[str, Any]] | None:
    """The list of messages that the text spells, if any. Other JSON, even one message, is someone's text."""
    if not (_OPENING.match(text) and _SPEAKER.search(text)):
        return None
    if not isinstance(turns := parsed(text), list):
        return None
    if all(isinstance(t, dict) and t.keys() & {"role", "from"} and t.keys() & CONTENT_FIELDS for t in turns):
        return (
            turns
            if any(str(t.get("role") or t.get("from")).strip().lower() in ROLES for t in turns)
            else None
        )
    return None


def strict_turns(text: str, column: str) -> list[dict[str, Any]] | None:
    """Like `written_turns`, but a list of messages that is damaged does not pass as text."""
    if not _OPENING.match(text):
        return None
    if turns := written_turns(text):
        return turns
    is_list = text.rstrip().endswith("]") or "}]" not in text
    if is_list and _SPEAKER.search(text) and _CONTENT.search(text) and parsed(text) is None:
        raise UserError(
            f"{column} looks like messages but is neither JSON nor a Python list: it may be cut short. "
            "Save the data as JSONL. If it is meant as text, make it a message's content."
        )
    return None


def plain_numbers(value: Any) -> Any:
    """As `json.loads` gives it, so that a template prints the numbers as it would elsewhere."""
    if isinstance(value, dict):
        return {key: plain_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain_numbers(item) for item in value]
    return float(value) if isinstance(value, Written) else value
