"""Printing that keeps users' text as text."""

import re
import sys

from rich.console import Console

# Control characters other than tab and newline, and the marks that reorder a line.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey instead of showing."""
    return _UNPRINTABLE.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def console(stderr: bool = False) -> Console:
    """A console that reads no markup. Pass users' text through `printable` first."""
    plain = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not plain.is_terminal:
        plain.width = 200  # a log file has no edge to wrap at
    return plain


def warn(text: str) -> None:
    print(f"Warning: {printable(text)}", file=sys.stderr)
