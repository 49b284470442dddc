"""The standard output, which may be a pipe whose reader leaves early."""

import errno
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from typing import Any, TextIO, cast

from padless.errors import CannotLog


class Output:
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
                raise CannotLog(f"Cannot write the standard output: {error.strerror}.") from error
            if error.errno == errno.EPIPE:  # a terminal sends its own signal, which nohup ignores
                self._pipe_is_closed = True
                self._on_closed()
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


def surviving_closed_pipes() -> AbstractContextManager[Any]:
    """Within this, `padless ... | head` raises nothing when `head` has had enough."""
    return (
        nullcontext() if isinstance(sys.stdout, Output) else redirect_stdout(cast(TextIO, Output(sys.stdout)))
    )
