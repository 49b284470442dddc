"""Starting the worker, showing what it prints, and ending it."""

import codecs
import os
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from padless.worker.memory import bytes_below
from padless.worker.protocol import ORPHAN_SECONDS

EXIT_SECONDS = 3  # for the files' own clean-up
_RUNNING: "weakref.WeakSet[Process]" = weakref.WeakSet()


def workers_peak_gib() -> float:
    """Of all the workers that this process has running."""
    return sum(process.peak_bytes() for process in list(_RUNNING)) / 2**30


class Process:
    def __init__(self) -> None:
        self.channel, theirs = Pipe()
        lifeline, self._lifeline = Pipe(duplex=False)  # the system closes it however this process ends
        with theirs, lifeline:
            ends = [theirs.fileno(), lifeline.fileno()]
            arguments = [*ends, ORPHAN_SECONDS]
            self._process = subprocess.Popen(
                [sys.executable, "-uP", Path(__file__).with_name("main.py"), *map(str, arguments)],
                pass_fds=ends,
                start_new_session=True,  # Ctrl-C is the trainer's to act on
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=os.environ | {"PYTHONIOENCODING": "utf-8:backslashreplace"},
            )
        self._relays = [
            threading.Thread(target=_relay, args=[getattr(self._process, name), name], daemon=True)
            for name in ("stdout", "stderr")
        ]
        for relay in self._relays:
            relay.start()
        self._peak_bytes = 0
        _RUNNING.add(self)

    def peak_bytes(self) -> int:
        self._peak_bytes = max(self._peak_bytes, bytes_below(self._process.pid))
        return self._peak_bytes

    def status(self) -> int | None:
        """None while it runs."""
        return self._process.poll()

    def end(self, kill: bool) -> None:
        """Wait for it to leave by itself, unless `kill`, and then kill all that is left of it."""
        _RUNNING.discard(self)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if kill else EXIT_SECONDS)
        with self._lifeline, suppress(BrokenPipeError):
            self._lifeline.send_bytes(b"")
        self._process.wait()
        for relay in set(self._relays) - {threading.current_thread()}:  # the collector runs on any thread
            relay.join(EXIT_SECONDS)


def _relay(pipe: Any, stream: str) -> None:
    """Through this process's own streams, so that prints land above the progress bar."""
    with pipe:
        for text in codecs.iterdecode(iter(pipe.read1, b""), "utf-8", "replace"):
            with suppress(OSError, ValueError):  # the pipe must be drained even if nobody is reading
                getattr(sys, stream).write(text)
