"""The trainer's side of the subprocess that runs users' reward functions and environments.

It starts the subprocess, asks it to call those functions and methods, and enforces their timeouts.
"""

import codecs
import math
import os
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import Pipe
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from padless.errors import UserError
from padless.images.store import ImageStore
from padless.terminal import printable
from padless.worker.parent_watchdog import build_watchdog_command
from padless.worker.protocol import ORPHAN_SECONDS, ErrorInfo

EXIT_SECONDS = 3  # how long user code may take to clean up when the worker is closed
TICK_SECONDS = 0.05  # how often timeouts are checked
# The subprocess counts as stuck after this long without a message, if calls are pending and none is still
# within its timeout.
STUCK_SECONDS = 30
_RUNNING: "weakref.WeakSet[WorkerProcess]" = weakref.WeakSet()


def workers_peak_gib() -> float:
    """Return the total peak RAM, in GiB, of this rank's reward and environment subprocesses (0 off Linux)."""
    return sum(process.peak_bytes() for process in list(_RUNNING)) / 2**30


class WorkerProcess:
    """The subprocess that runs user code, under a watchdog process that kills it if the trainer dies."""

    def __init__(self) -> None:
        self.channel, worker_end = Pipe()
        lifeline, self._lifeline = Pipe(duplex=False)  # `parent_watchdog.py` sees this close
        with worker_end, lifeline:
            channel_fd, lifeline_fd = worker_end.fileno(), lifeline.fileno()
            command = [sys.executable, "-uP", str(Path(__file__).with_name("main.py")), str(channel_fd)]
            self._process = subprocess.Popen(
                build_watchdog_command(command, lifeline_fd, ORPHAN_SECONDS, pass_fds=[channel_fd]),
                pass_fds=[channel_fd, lifeline_fd],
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
        """Return the exit status, or None while the subprocess runs."""
        return self._process.poll()

    def end(self, kill: bool) -> None:
        """Kill the subprocess and its descendants. Unless `kill`, first give it time to exit by itself."""
        _RUNNING.discard(self)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if kill else EXIT_SECONDS)
        with self._lifeline, suppress(BrokenPipeError):
            self._lifeline.send_bytes(b"")
        self._process.wait()
        # The garbage collector may call this on one of the output threads, which cannot join itself.
        for relay in set(self._relays) - {threading.current_thread()}:
            relay.join(EXIT_SECONDS)


def _relay(pipe: Any, stream: str) -> None:
    """Copy the subprocess's output to `sys.stdout` or `sys.stderr`, so it appears above the progress bar."""
    with pipe:
        for text in codecs.iterdecode(iter(pipe.read1, b""), "utf-8", "replace"):
            with suppress(OSError, ValueError):  # the pipe must be drained even if nobody is reading
                getattr(sys, stream).write(text)


def _tree_bytes(watchdog_pid: int) -> int:
    """Return the peak RAM of the worker subprocess plus the current RAM of processes that it started."""
    workers = _children(watchdog_pid)
    descendants = [pid for worker in workers for pid in _descendants(worker)]
    # Pss (proportional set size) splits shared memory among processes, so forks are not counted twice.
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


class CallFailed(Exception):
    """A user's reward function or environment method failed: it raised, unless a subclass says otherwise."""

    def __init__(self, info: ErrorInfo) -> None:
        super().__init__(info.trace or info.reason)
        self.info = info
        self.reason = printable(info.reason)
        self.index = 0  # which of its request's calls failed


class CallTimedOut(CallFailed):
    """A user's reward function or environment method ran for longer than its timeout."""


class WorkerEnded(CallFailed):
    """A reward function or environment method gave no result, because of the subprocess that runs it.

    The subprocess has exited, is stuck, or was told to stop all user code.
    """


@dataclass
class _PendingCall:
    name: str
    timeout: float
    wait_for_interrupt: bool
    started: bool = False
    future: Future[Any] = field(default_factory=Future)

    def resolve(self, result: Any) -> None:
        with suppress(InvalidStateError):  # the future was cancelled
            if isinstance(result, CallFailed):
                self.future.set_exception(result)
            else:
                self.future.set_result(result)


class Worker:
    """A subprocess that runs users' reward functions and environments, and the client that talks to it.

    Three background threads write requests, read results and check timeouts, so no caller blocks on the pipe.
    `images` has the files of the images that user code is passed.
    """

    def __init__(self, gpu: int | None = None, images: ImageStore | None = None) -> None:
        self._process, self._images = WorkerProcess(), images
        self._lock = threading.Lock()
        self._outbox: SimpleQueue[Any] = SimpleQueue()
        self._pending: dict[int, _PendingCall] = {}  # by call id
        self._deadlines: dict[int, float] = {}  # of the calls that have started and not yet timed out
        self._next_id = 0
        self._clock = 0.0  # seconds, without those in which this process was stalled
        self._last_activity = 0.0  # on `_clock`
        self._end_reason: str | None = None  # set once the worker takes no more calls
        self._closing = threading.Lock()  # acquired by the first `close`, and never released
        self._outbox.put((sys.path, gpu))
        for target in (self._write_requests, self._read_events, self._watch):
            threading.Thread(target=target, daemon=True).start()

    @property
    def has_ended(self) -> bool:
        return self._end_reason is not None

    def load(self, method: str, path: Path, *arguments: Any) -> Any:
        """Have the subprocess import a user's file, and wait for the result. A failure closes the subprocess.

        `method` is "load_functions", "load_environment" or "load_agent".
        """
        try:
            return self.submit((method, path, *arguments), path.name, None)[0].result()
        except CallFailed as error:
            self.close()
            raise UserError(f"Cannot import {path}: {error.reason}") from error
        except BaseException:
            self.close(kill=True)
            raise

    def submit(
        self,
        request: tuple[Any, ...],
        name: str,
        timeout: float | None,
        num_calls: int = 1,
        wait_for_interrupt: bool = False,
    ) -> list[Future[Any]]:
        """Ask the subprocess to run user code `num_calls` times, and return a future for each result.

        The code is a reward function or an environment method, and `name` names it in error messages. Each
        timeout runs from when the subprocess starts the function. With `wait_for_interrupt`, a method that
        times out fails only once it has really stopped, so that its environment object is free to run
        another.
        """
        calls = [_PendingCall(name, timeout or math.inf, wait_for_interrupt) for _ in range(num_calls)]
        with self._lock:
            end_reason = self._end_reason
            if end_reason is None:
                if not self._pending:
                    self._last_activity = self._clock
                self._pending.update(enumerate(calls, self._next_id))
                self._outbox.put((self._next_id, *request))
                self._next_id += num_calls
        if end_reason is not None:
            for call in calls:
                call.resolve(WorkerEnded(ErrorInfo(end_reason)))
        return [call.future for call in calls]

    def abandon(self) -> None:
        """Fail all pending futures, and have the subprocess stop user code and close all environments."""
        self._fail_all("the run is stopping")
        self.notify("abandon")

    def wait_until_closed(self, seconds: float | None) -> None:
        """After `abandon`, wait up to `seconds` for the user's environment objects to finish closing."""
        with suppress(TimeoutError, CallFailed):
            # Ping first with a wait of 0. If even that gets no answer, the subprocess is stuck: skip the real
            # wait.
            self.submit(("wait_until_closed", 0), "close", None)[0].result(EXIT_SECONDS)
            self.submit(("wait_until_closed", seconds or math.inf), "close", None)[0].result(seconds)

    def close(self, kill: bool = False) -> None:
        """End the subprocess and all of its descendants. `kill` gives user code no time to clean up."""
        if self._closing.acquire(blocking=False):
            self.notify("shutdown")
            self._end_reason = self._end_reason or "the worker process has been closed"
            self._outbox.put(None)
            self._process.end(kill)

    def notify(self, *request: Any) -> None:
        """Send the subprocess a request that expects no answer.

        This method takes no lock, to avoid a deadlock: `close` uses it, and the garbage collector may run
        `close` on a thread that already holds the lock.
        """
        if not self.has_ended:
            self._outbox.put((None, *request))

    def _write_requests(self) -> None:
        try:
            for request in iter(self._outbox.get, None):
                self._process.channel.send(request)
        except ConnectionError:
            pass  # `_watch` reports how the worker died
        except Exception as error:
            self._end_reason = f"the arguments cannot be sent to the worker process: {error}"

    def _read_events(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._handle_event(*self._process.channel.recv())

    def _handle_event(self, event: str, call_id: int, content: Any) -> None:
        if event == "needs_image":
            self.notify("receive_image", content, self._read_image(content))
        with self._lock:
            self._last_activity = self._clock
            call = self._pending.get(call_id)
            if call is None:
                return
            if event == "started":
                call.started = True
                self._deadlines[call_id] = self._clock + call.timeout + TICK_SECONDS
                return
            del self._pending[call_id]
            self._deadlines.pop(call_id, None)
        if event == "stopped":
            call.resolve(CallTimedOut(ErrorInfo("timed out", seconds=call.timeout)))
        elif event == "failed":
            call.resolve(CallFailed(content))
        else:
            call.resolve(content)

    def _read_image(self, key: int) -> bytes | None:
        assert self._images is not None
        with suppress(KeyError, OSError, UserError):  # it has been released, or its file has changed
            return self._images.read(key)
        return None

    def _watch(self) -> None:
        """Enforce the timeouts of user code until the subprocess ends, and then fail all pending futures."""
        while self._end_reason is None:
            exit_status, before = self._process.status(), time.monotonic()
            time.sleep(TICK_SECONDS)  # if the worker has exited, its last events are read meanwhile
            # Cap the elapsed time: if the trainer itself was stalled, that must not count towards calls'
            # timeouts.
            self._tick(min(time.monotonic() - before, 2 * TICK_SECONDS), exit_status)
        self.close(kill=True)
        self._fail_all(self._end_reason)

    def _tick(self, seconds: float, exit_status: int | None) -> None:
        with self._lock:
            self._clock += seconds
            timed_out = {
                call_id: self._pending[call_id]
                for call_id, deadline in self._deadlines.items()
                if deadline <= self._clock
            }
            for call_id in timed_out:
                del self._deadlines[call_id]
                self._last_activity = self._clock
            if reason := self._diagnose(exit_status):
                self._end_reason = self._end_reason or reason
        for call_id, call in timed_out.items():
            self.notify("interrupt", call_id)
            if not call.wait_for_interrupt:
                self._handle_event("stopped", call_id, None)

    def _fail_all(self, reason: str) -> None:
        with self._lock:
            pending, self._pending, self._deadlines = self._pending, {}, {}
        for call in pending.values():
            call.resolve(WorkerEnded(ErrorInfo(reason)))

    def _diagnose(self, exit_status: int | None) -> str | None:
        """Return an explanation if the subprocess has exited or is stuck, and None if it is healthy."""
        if exit_status is None and not self._is_stuck():
            return None
        running = ", ".join(sorted({f"{call.name}()" for call in self._pending.values() if call.started}))
        if exit_status is not None:
            where = f", in {running}" if running else ""
            return f"the worker process ended with status {exit_status}{where}"
        where = f" in {running}" if running else ""
        return (
            f"the worker process is stuck{where}. Compiled code that holds the GIL cannot be interrupted, "
            "nor can an async function that blocks: run such work in a subprocess."
        )

    def _is_stuck(self) -> bool:
        silence = self._clock - self._last_activity
        if self._deadlines or not self._pending or silence < STUCK_SECONDS:
            return False
        return silence >= max(call.timeout for call in self._pending.values())
