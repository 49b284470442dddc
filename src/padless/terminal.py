"""Printing to the terminal: escaping users' text, surviving a closed pipe, and showing progress."""

import errno
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout, suppress
from typing import Any, TextIO, cast

from rich.console import Console

from padless.errors import LogWriteError

PROGRESS_DELAY_SECONDS = 1.5  # work that ends sooner shows nothing
PROGRESS_LINE_SECONDS = 10.0  # between plain lines, where there is no terminal for a bar
ProgressStatus = Callable[[], tuple[float | None, str]]
# Control characters other than tab and newline, Unicode's text-direction marks, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape the control characters that a terminal would act on instead of showing."""
    return _UNPRINTABLE.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def console(stderr: bool = False) -> Console:
    """Return a rich console that interprets no markup. Pass users' text through `printable` first."""
    plain = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not plain.is_terminal:
        plain.width = 200  # a log file has no edge to wrap at
    return plain


def warn(text: str) -> None:
    print(f"Warning: {printable(text)}", file=sys.stderr)


class GuardedStdout:
    """Wraps stdout, and discards all text once its pipe has closed or its terminal has hung up."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._pipe_is_closed = file, False
        self._on_closed: Callable[[], None] = lambda: None

    def when_closed(self, call: Callable[[], None]) -> None:
        """Run `call` when a write finds the pipe closed, or at once if that has already happened."""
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
            if error.errno == errno.EPIPE:  # on EIO the terminal sends SIGHUP, which nohup can ignore
                self._pipe_is_closed = True
                self._on_closed()
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


def guard_stdout() -> AbstractContextManager[Any]:
    """Return a context in which `padless ... | head` raises no error when `head` exits."""
    if isinstance(sys.stdout, GuardedStdout):
        return nullcontext()
    return redirect_stdout(cast(TextIO, GuardedStdout(sys.stdout)))


def is_main_rank() -> bool:
    """Return whether this process is rank 0 or runs alone. It needs neither torch nor a process group."""
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def show_progress(description: str, status: ProgressStatus = lambda: (None, "")) -> Iterator[None]:
    """Show on the main rank's stderr that the block is running: as a bar on a terminal, else as plain lines.

    A background thread draws, so the block may be one long call. The thread polls `status` for the fraction
    that is done (None if unknown) and a detail such as "1,200 rows".
    """
    if not is_main_rank():
        yield
        return
    done = threading.Event()
    thread = threading.Thread(target=_draw_progress, args=(printable(description), status, done), daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _draw_progress(description: str, status: ProgressStatus, done: threading.Event) -> None:
    started = time.monotonic()
    if done.wait(PROGRESS_DELAY_SECONDS):
        return
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table

    def poll() -> tuple[float | None, str]:
        fraction, detail = status()
        percent = "" if fraction is None else f"{fraction:.0%}"
        return fraction, ", ".join(filter(None, (percent, detail, f"{time.monotonic() - started:.0f} s")))

    def render_bar() -> Table:
        fraction, text = poll()
        row = Table.grid(padding=(0, 1))
        row.add_row(description, ProgressBar(None if fraction is None else 1, fraction or 0, width=20), text)
        return row

    output = console(stderr=True)
    with suppress(OSError):  # a closed stderr must not disturb the work
        if output.is_terminal and not output.is_dumb_terminal:
            # rich must not replace sys.stdout from this thread, since the main thread may be doing so too.
            with Live(
                console=output,
                get_renderable=render_bar,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            ):
                done.wait()
            return
        while not done.is_set():
            print(f"{description}: {poll()[1]}", file=sys.stderr, flush=True)
            done.wait(PROGRESS_LINE_SECONDS)
