"""Starting the worker, showing what it prints, and ending it."""

import codecs
import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from padless.worker.guard import guarded_command
from padless.worker.protocol import ORPHAN_SECONDS

EXIT_SECONDS = 3  # for the files' own clean-up
_RUNNING: "weakref.WeakSet[WorkerProcess]" = weakref.WeakSet()


def workers_peak_gib() -> float:
    """Of all the workers that this process has running."""
    return sum(process.peak_bytes() for process in list(_RUNNING)) / 2**30


class WorkerProcess:
    def __init__(self) -> None:
        self.channel, theirs = Pipe()
        lifeline, self._lifeline = Pipe(duplex=False)  # the system closes it however this process ends
        with theirs, lifeline:
            ends = [theirs.fileno(), lifeline.fileno()]
            command = [sys.executable, "-uP", str(Path(__file__).with_name("main.py")), str(theirs.fileno())]
            self._process = subprocess.Popen(
                guarded_command(command, lifeline.fileno(), ORPHAN_SECONDS, pass_fds=[theirs.fileno()]),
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
        self._peak_bytes = max(self._peak_bytes, _tree_bytes(self._process.pid))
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


# MERGED: The memory of the processes that run users' code, as Linux reports it. Elsewhere it reads as 0.


def _tree_bytes(keeper: int) -> int:
    """The peak of the keeper's server, and what the processes that it has started hold now."""
    servers = _children(keeper)
    started = [pid for server in servers for pid in _descendants(server)]
    # Pss divides a page among the processes that share it, as forked ones do.
    shares = sum(_bytes(pid, "smaps_rollup", "\nPss:") for pid in started)
    return shares + sum(_bytes(server, "status", "VmHWM:") for server in servers)


def _descendants(pid: int) -> Iterator[int]:
    for child in _children(pid):
        yield child
        yield from _descendants(child)


def _children(pid: int) -> list[int]:
    children: list[int] = []
    with suppress(OSError):  # it may end at any moment
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                children += map(int, (thread / "children").read_text().split())
    return children


def _bytes(pid: int, file: str, field: str) -> int:
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/{file}").read_text().partition(field)[2].split()[0]) * 1024
    return 0
