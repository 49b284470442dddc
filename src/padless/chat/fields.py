"""Parses the names and values of dataset columns and chat messages' fields. These are not config fields.

Lists, objects and flags are often saved as text: as JSON, or as pandas and NumPy print Python's values.
"""

import ast
import json
import math
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from padless.config import DataConfig
from padless.errors import UserError

# The most characters outside string literals to give `ast.literal_eval`, which needs up to 1 KB for each.
MAX_PYTHON_SYNTAX = 200_000
_FLAGS: dict[str | float, bool] = {
    **dict.fromkeys(("true", "yes", "good", 1), True),
    **dict.fromkeys(("false", "no", "bad", 0, -1), False),
}
# Matches what NumPy prints differently from Python: no comma between items, and `array([], dtype=object)`
# around an inner list. String literals are matched too, so that their content is left alone.
_NUMPY_SYNTAX = re.compile(
    r"""(?P<string>'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?)|(?P<gap>(?<=\})\s++(?=\{))"""
    r"|\barray(?=\()|,\s*+dtype=object(?=\))"
)


@lru_cache(maxsize=4096)
def normalise_name(name: str) -> str:
    """Return a column's name in lower snake case, so that ` Ground Truth` matches `ground_truth`."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def format_names(names: Iterable[str], limit: int = 12) -> str:
    """Join names with commas for an error message, shortening long ones and showing at most `limit`."""
    shown = [name if len(name) <= 40 else name[:40] + "..." for name in names]
    if len(shown) > limit:
        shown = [*shown[:limit], "..."]
    return ", ".join(shown) or "none"


def format_ignore_override(data: DataConfig, *names: str) -> str:
    """Return the `data.ignore_columns` override that adds `names` to the columns that are already ignored."""
    ignored = {*map(normalise_name, data.ignore_columns), *names}
    return f"{data.key('ignore_columns')}=[{','.join(sorted(ignored))}]"


class VerbatimFloat(float):
    """A JSON number that prints as the file spells it: `1.50`, not `1.5`."""

    text: str

    def __new__(cls, text: str) -> "VerbatimFloat":
        number = super().__new__(cls, text)
        number.text = str(text)
        return number

    def __str__(self) -> str:
        return self.text


def to_plain_floats(value: Any) -> Any:
    """Replace every nested `VerbatimFloat` by a plain float, so that a chat template prints 1.50 as 1.5.

    That is how transformers would print the number.
    """
    if isinstance(value, dict):
        return {key: to_plain_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [to_plain_floats(item) for item in value]
    return float(value) if isinstance(value, VerbatimFloat) else value


def is_null(value: Any) -> bool:
    """Return whether a value is missing: None, or the NaN that pandas writes for it."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def to_text(value: Any, column: str) -> str:
    """Convert a scalar cell to text, spelled as in the data file. A missing value becomes ""."""
    if isinstance(value, str):
        return value
    if isinstance(value, list | dict | bytes):
        raise UserError(f"{column} must be text, not a {type(value).__name__}.")
    if is_null(value):
        return ""
    return json.dumps(value) if isinstance(value, bool) else str(value)


def parse_flag(value: Any) -> bool | None:
    """Read a boolean from true/false, yes/no, good/bad or 1/0/-1. Return None for any other value."""
    text = str(value).strip().lower().replace("\N{MINUS SIGN}", "-").removesuffix(",0")
    with suppress(ValueError):
        return _FLAGS[text] if text in _FLAGS else _FLAGS.get(float(text))
    return None


def parse_literal(text: str) -> Any:
    """Parse text as JSON, or else as a Python or NumPy literal. Return None if it is neither."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if len(text) > MAX_PYTHON_SYNTAX and len(_NUMPY_SYNTAX.sub("s", text)) > MAX_PYTHON_SYNTAX:
        return None
    text = _NUMPY_SYNTAX.sub(lambda match: "," if match["gap"] else match["string"] or "", text.strip())
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python warns about invalid escapes in the text
        return json.loads(json.dumps(ast.literal_eval(text)))
    return None


class UnparsableValue(UserError):
    """Raised for a string that should hold a list or an object, but is neither JSON nor a Python literal."""


def parse_structured(value: Any, column: str) -> Any:
    """Return a list or an object, parsing it first if it was saved as a string, as it is in a CSV file."""
    if not isinstance(value, str):
        return value
    if value.strip() in ("", "null"):
        return None
    parsed = parse_literal(value)
    if parsed is None:
        raise UnparsableValue(f"{column} must be a list or an object, or one written as JSON.")
    return parsed


def parse_list(value: Any, column: str) -> list[Any]:
    """Return tool calls or schemas as a list. The value is one item or a list, and either may be a string."""
    value = parse_structured(value, column)
    if not value:
        return []
    items = value if isinstance(value, list) else [value]
    return [to_plain_floats(parse_structured(item, column)) for item in items]
