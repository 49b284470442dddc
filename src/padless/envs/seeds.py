"""The seed that an environment's `reset` gets."""

import re
from typing import Any

from padless.data.literals import is_null

NUMBER = re.compile(r"[+-]?\d+|(?P<float>[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan)", re.ASCII)
MISSING = ("null", "none", "na", "n/a", "\\n")  # as databases, Python and R write an empty cell


def seed_of(value: Any, drawn: int, from_table: bool) -> Any:
    """The row's `seed` column, or `drawn` if that is empty. A CSV file's cells arrive as text."""
    if isinstance(value, str):
        text = value.strip().lower()
        if not text or (from_table and text in MISSING):
            return drawn
        if from_table and (number := NUMBER.fullmatch(text)):
            value = float(text) if number["float"] else int(text)
    if is_null(value):
        return drawn
    # pandas writes 7 as 7.0 in a column that has an empty cell.
    return int(value) if isinstance(value, float) and value.is_integer() else value
