"""Printing that keeps users' text as text."""

import errno
import os
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from typing import Any, TextIO, cast

from rich.console import Console

from padless.errors import LogWriteError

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


# MERGED: The standard output, which may be a pipe whose reader leaves early.


class GuardedStdout:
    """Stands in for stdout. Once its pipe has closed or its terminal has hung up, it discards the text."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._pipe_is_closed = file, False
        self._on_closed: Callable[[], None] = lambda: None

    def when_closed(self, call: Callable[[], None]) -> None:
        """Calls back when a write finds the pipe closed, or at once if one has."""
        self._on_closed = call
        if self._pipe_is_closed:
            call()

    def write(self, text: str) -> int:
        try:
            self._file.write(text)
            self._file.flush()
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._file.fileno())
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise LogWriteError(f"Cannot write the standard output: {error.strerror}.") from error
            if error.errno == errno.EPIPE:  # a terminal sends its own signal, which nohup ignores
                self._pipe_is_closed = True
                self._on_closed()
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


def guard_stdout() -> AbstractContextManager[Any]:
    """Within this, `padless ... | head` raises nothing when `head` has had enough."""
    return (
        nullcontext()
        if isinstance(sys.stdout, GuardedStdout)
        else redirect_stdout(cast(TextIO, GuardedStdout(sys.stdout)))
    )
