"""Starts and descriptors the worker process, relays what it prints, and measures its memory."""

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

EXIT_SECONDS = 3  # how long user code may take to clean up when the worker is closed
_RUNNING: "weakref.WeakSet[WorkerProcess]" = weakref.WeakSet()


def workers_peak_gib() -> float:
    """Return the summed peak memory of this process's running workers. Outside Linux it is 0."""
    return sum(process.peak_bytes() for process in list(_RUNNING)) / 2**30


class WorkerProcess:
    """The worker's operating-system process, under a guard that kills it if the trainer dies."""

    def __init__(self) -> None:
        self.channel, worker_end = Pipe()
        lifeline, self._lifeline = Pipe(duplex=False)  # the guard watches this; see `guard.py`
        with worker_end, lifeline:
            descriptors = [worker_end.fileno(), lifeline.fileno()]
            command = [
                sys.executable,
                "-uP",
                str(Path(__file__).with_name("main.py")),
                str(worker_end.fileno()),
            ]
            self._process = subprocess.Popen(
                guarded_command(command, lifeline.fileno(), ORPHAN_SECONDS, pass_fds=[worker_end.fileno()]),
                pass_fds=descriptors,
                start_new_session=True,  # so that only the trainer receives Ctrl-C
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
        """Return the exit status, or None while the worker runs."""
        return self._process.poll()

    def end(self, kill: bool) -> None:
        """Kill the worker and its descendants. Unless `kill`, first give it time to exit by itself."""
        _RUNNING.discard(self)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if kill else EXIT_SECONDS)
        with self._lifeline, suppress(BrokenPipeError):
            self._lifeline.send_bytes(b"")
        self._process.wait()
        # A finalizer may call this on any thread, including a relay, which cannot join itself.
        for relay in set(self._relays) - {threading.current_thread()}:
            relay.join(EXIT_SECONDS)


def _relay(pipe: Any, stream: str) -> None:
    """Copy the worker's output to `sys.stdout` or `sys.stderr`, so that it appears above the progress bar."""
    with pipe:
        for text in codecs.iterdecode(iter(pipe.read1, b""), "utf-8", "replace"):
            with suppress(OSError, ValueError):  # the pipe must be drained even if nobody is reading
                getattr(sys, stream).write(text)


def _tree_bytes(guard_pid: int) -> int:
    """Return the worker's peak memory plus the current memory of the processes that user code started."""
    workers = _children(guard_pid)
    descendants = [pid for worker in workers for pid in _descendants(worker)]
    # Pss divides a page among the processes that share it, so forked processes are not counted twice.
    descendant_bytes = sum(_read_proc_bytes(pid, "smaps_rollup", "\nPss:") for pid in descendants)
    return descendant_bytes + sum(map(peak_resident_bytes, workers))


def _descendants(pid: int) -> Iterator[int]:
    for child in _children(pid):
        yield child
        yield from _descendants(child)


def _children(pid: int) -> list[int]:
    children: list[int] = []
    with suppress(OSError):  # the process may end at any moment
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                children += map(int, (thread / "children").read_text().split())
    return children


def peak_resident_bytes(pid: int) -> int:
    """Return the most resident memory that a process has had, or 0 where there is no `/proc`."""
    return _read_proc_bytes(pid, "status", "VmHWM:")


def _read_proc_bytes(pid: int, file: str, field: str) -> int:
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/{file}").read_text().partition(field)[2].split()[0]) * 1024
    return 0
