"""The trainer's end of the worker: calls as futures, each under a time limit."""

import math
import sys
import threading
import time
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from padless.errors import UserError
from padless.terminal import printable
from padless.worker.process import EXIT_SECONDS, WorkerProcess
from padless.worker.protocol import ErrorInfo

TICK_SECONDS = 0.05
STUCK_SECONDS = 30  # of silence, when no call has time left and an answer is owed


class CallFailed(Exception):
    """The function raised, unless a subclass says otherwise."""

    number = 0  # among its request's calls

    def __init__(self, failure: ErrorInfo) -> None:
        super().__init__(failure.trace or failure.reason)
        self.failure, self.reason = failure, printable(failure.reason)

    def of_call(self, number: int) -> "CallFailed":
        self.number = number
        return self


class CallTimedOut(CallFailed):
    """The time is up."""


class WorkerEnded(CallFailed):
    """The process is gone, or stuck."""


@dataclass
class _PendingCall:
    name: str
    timeout: float
    interrupt: bool
    started: bool = False
    future: Future[Any] = field(default_factory=Future)

    def settle(self, outcome: Any) -> None:
        with suppress(InvalidStateError):  # cancelled
            (self.future.set_exception if isinstance(outcome, CallFailed) else self.future.set_result)(
                outcome
            )


class Worker:
    """One thread writes, one reads and one keeps time, so that no caller waits for the pipe."""

    def __init__(self, gpu: int | None = None) -> None:
        self._process, self._lock = WorkerProcess(), threading.Lock()
        self._outbox: SimpleQueue[Any] = SimpleQueue()
        self._pending: dict[int, _PendingCall] = {}
        self._deadlines: dict[int, float] = {}  # of the calls that are running and have time left
        self._numbers, self._clock, self._heard = 0, 0.0, 0.0
        self._end: str | None = None  # why it takes no more calls
        self._closing = threading.Lock()  # whoever takes it closes the process, and keeps it
        self._outbox.put((sys.path, gpu))
        for target in (self._write, self._read, self._keep_time):
            threading.Thread(target=target, daemon=True).start()

    @property
    def has_ended(self) -> bool:
        return self._end is not None

    def load(self, method: str, path: Path, *arguments: Any) -> Any:
        try:
            return self.submit((method, path, *arguments), path.name, None)[0].result()
        except BaseException as error:
            self.close(kill=not isinstance(error, CallFailed))
            if isinstance(error, CallFailed):
                raise UserError(f"Cannot import {path}: {error.reason}") from error
            raise

    def submit(
        self,
        request: tuple[Any, ...],
        name: str,
        timeout: float | None,
        calls: int = 1,
        interrupt: bool = False,
    ) -> list[Future[Any]]:
        """With `interrupt`, an overdue call is stopped before its future fails, so that others can follow."""
        pending = [_PendingCall(name, timeout or math.inf, interrupt) for _ in range(calls)]
        with self._lock:
            if (end := self._end) is None:
                self._heard = self._heard if self._pending else self._clock
                self._pending.update(enumerate(pending, self._numbers))
                self._outbox.put((self._numbers, *request))
                self._numbers += calls
        for each in pending if end else ():
            each.settle(WorkerEnded(ErrorInfo(str(end))))
        return [each.future for each in pending]

    def tell(self, *request: Any) -> None:
        """A request that has no answer. It takes no lock, since a finalizer may close the worker."""
        if not self.has_ended:
            self._outbox.put((None, *request))

    def abandon(self) -> None:
        """Fails and interrupts all calls. The worker then closes all of the environment's instances."""
        self._fail_all("the run is stopping")
        self.tell("abandon")

    def wait_until_closed(self, seconds: float | None) -> None:
        """After `abandon`. A process that is stuck, and so answers nothing, is not waited for."""
        with suppress(TimeoutError, CallFailed):
            self.submit(("wait_until_closed", 0), "close", None)[0].result(EXIT_SECONDS)
            self.submit(("wait_until_closed", seconds or math.inf), "close", None)[0].result(seconds)

    def close(self, kill: bool = False) -> None:
        """End the process, and any that it started. `kill` leaves the files no time to clean up."""
        if self._closing.acquire(blocking=False):
            self.tell("leave")
            self._end = self._end or "its process has been closed"
            self._outbox.put(None)
            self._process.end(kill)

    def _write(self) -> None:
        try:
            for request in iter(self._outbox.get, None):
                self._process.channel.send(request)
        except ConnectionError:
            pass  # `_keep_time` will say how it died
        except Exception as error:
            self._end = f"its arguments cannot be sent to its process: {error}"

    def _read(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._receive(*self._process.channel.recv())

    def _receive(self, event: str, number: int, content: Any) -> None:
        with self._lock:
            self._heard = self._clock
            if (call := self._pending.get(number)) is None:
                return
            if event == "started":
                call.started, self._deadlines[number] = True, self._clock + call.timeout + TICK_SECONDS
                return
            del self._pending[number]
            self._deadlines.pop(number, None)
        if event == "stopped":
            content = CallTimedOut(ErrorInfo("out of time", seconds=call.timeout))
        call.settle(CallFailed(content) if event == "failed" else content)

    def _keep_time(self) -> None:
        while self._end is None:
            status, before = self._process.status(), time.monotonic()
            time.sleep(TICK_SECONDS)  # in which its last words are read
            # While this process is held up, answers lie unread. That time is not the calls'.
            self._tick(min(time.monotonic() - before, 2 * TICK_SECONDS), status)
        self.close(kill=True)
        self._fail_all(self._end)

    def _tick(self, seconds: float, status: int | None) -> None:
        with self._lock:
            self._clock += seconds
            late = {n: self._pending[n] for n, deadline in self._deadlines.items() if deadline <= self._clock}
            for number in late:
                del self._deadlines[number]
                self._heard = self._clock
            if why := self._why_ended(status):
                self._end = self._end or why
        for number, call in late.items():
            self.tell("interrupt", [number])
            if not call.interrupt:
                self._receive("stopped", number, None)

    def _fail_all(self, reason: str) -> None:
        with self._lock:
            left, self._pending, self._deadlines = self._pending, {}, {}
        for call in left.values():
            call.settle(WorkerEnded(ErrorInfo(reason)))

    def _why_ended(self, status: int | None) -> str | None:
        silence, calls = self._clock - self._heard, self._pending.values()
        if status is None and (self._deadlines or not calls or silence < STUCK_SECONDS):
            return None
        running = ", ".join(sorted({f"{call.name}()" for call in calls if call.started}))
        if status is not None:
            return f"its process ended with status {status}" + f", in {running}" * bool(running)
        if silence < max(call.timeout for call in calls):
            return None
        return (
            "its process is stuck" + f" in {running}" * bool(running) + ". Compiled code that holds the GIL "
            "cannot be interrupted, nor can an async function that blocks: run such work in a subprocess."
        )
