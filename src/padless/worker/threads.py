"""Where users' code runs: on the event loop, or on a thread from which an overdue call can be thrown out."""

import ctypes
import os
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cached_property
from queue import SimpleQueue
from typing import Any

WAKE = signal.SIGURG  # which a process ignores by default, so users' child processes do too


class Interrupted(BaseException):
    """Raised inside a call that is out of time."""


class SerialExecutor:
    """Runs what it is given, in order."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[Callable[[], object] | None] = SimpleQueue()

    def start(self) -> "SerialExecutor":
        threading.Thread(target=self.run, daemon=True).start()
        return self

    def run(self) -> None:
        for work in iter(self._queue.get, None):
            work()
            del work  # it may hold an instance that is to be freed

    def put(self, work: Callable[[], object]) -> None:
        self._queue.put(work)

    def when_idle(self) -> threading.Event:
        idle = threading.Event()
        self.put(idle.set)
        return idle

    def end(self) -> None:
        self._queue.put(None)


def run_and_wait(work: Callable[[], Any], put: Callable[[Callable[[], None]], None]) -> Any:
    """Waits for `work`, which `put` hands to another thread."""
    future: Future[Any] = Future()

    def settle() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    put(settle)
    return future.result()


class EventLoop:
    """One for the whole run: clients and locks stay bound to the loop that first used them."""

    def __init__(self, prepare: Callable[[], None]) -> None:
        self._prepare, self._has_thread = prepare, False

    @cached_property
    def _loop(self) -> Any:
        import asyncio

        return asyncio.new_event_loop()

    def start(self) -> None:
        """From now on it has a thread, so that it goes on while a plain function runs."""

        def run(loop: Any) -> None:
            while True:
                with suppress(SystemExit, KeyboardInterrupt):  # a task's, which its waiter gets too
                    loop.run_forever()

        threading.Thread(target=run, args=[self._loop], daemon=True).start()
        self._has_thread = True

    def result(self, awaitable: Awaitable[Any]) -> Any:
        return (
            self.submit(awaitable).result() if self._has_thread else self._loop.run_until_complete(awaitable)
        )

    def submit(self, awaitable: Awaitable[Any]) -> Future[Any]:
        import asyncio

        async def run() -> Any:
            self._prepare()
            return await awaitable

        return asyncio.run_coroutine_threadsafe(run(), self._loop)

    def call_later(self, seconds: float, function: Callable[[], None]) -> None:
        """Never happens if something blocks the loop for good."""
        self._loop.call_soon_threadsafe(self._loop.call_later, seconds, function)


class CallInterrupter:
    """One call, which another thread may stop."""

    def __init__(self) -> None:
        self.interrupted = False
        self._lock = threading.Lock()
        self._thread: int | None = None  # while it is in users' plain code
        self._task: Any = None  # while it is in users' async code

    @contextmanager
    def plain_code(self) -> Iterator[None]:
        with self._lock:
            if self.interrupted:
                raise Interrupted
            self._thread = threading.get_ident()
        try:
            yield
        finally:
            with self._lock:
                self._thread = None

    @contextmanager
    def async_code(self) -> Iterator[None]:
        import asyncio

        with self._lock:
            self._task = asyncio.current_task()
            if self.interrupted:
                self._task.cancel()
        try:
            yield
        finally:
            with self._lock:
                self._task = None

    @property
    def is_awaiting(self) -> bool:
        return self._task is not None

    def interrupt(self) -> bool:
        """Whether it is in plain code on a thread that can be left behind."""
        with self._lock:
            if self.interrupted:
                return False
            self.interrupted, is_main = True, self._thread == threading.main_thread().ident
            if self._task:
                self._task.get_loop().call_soon_threadsafe(self._task.cancel)
            if self._thread:
                _interrupt(self._thread)
                if is_main:
                    signal.pthread_kill(self._thread, WAKE)
            return bool(self._thread) and not is_main


def install_wake_handler() -> None:
    """A thread gets its exception when it next runs Python. A handler is Python, even during a sleep."""
    signal.signal(WAKE, lambda *_: None)


def survive_sigterm() -> None:
    """Slurm sends it to every process of a job. This one has instances to close before it ends."""

    def mask(how: int) -> None:
        signal.pthread_sigmask(how, [signal.SIGTERM])

    def restore() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        mask(signal.SIG_UNBLOCK)

    signal.signal(signal.SIGTERM, lambda *_: None)  # unlike SIG_IGN, this does not pass to other programs
    # A forked child must still end on it, even if it comes before the handler has been removed.
    os.register_at_fork(
        before=lambda: mask(signal.SIG_BLOCK),
        after_in_parent=lambda: mask(signal.SIG_UNBLOCK),
        after_in_child=restore,
    )


def _interrupt(thread: int) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Interrupted))


class NeedsMainThread(BaseException):
    """Not an Exception: a grader that turns every error into a reward of 0 would hide it."""


def refuse_alarms_on_threads() -> None:
    """Python refuses them too, but with a ValueError."""
    install = signal.signal

    def guarded(signalnum: Any, handler: Any) -> Any:
        if signalnum == signal.SIGALRM and threading.current_thread() is not threading.main_thread():
            raise NeedsMainThread("signal.alarm, which math-verify uses too, works only on the main thread")
        return install(signalnum, handler)

    signal.signal = guarded
