"""The threads and the event loop on which users' rewards and environments run, and how to interrupt them.

asyncio is imported inside functions, so that a worker with only synchronous functions starts faster.
"""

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

WAKE_SIGNAL = signal.SIGURG  # ignored by default, so it cannot harm a child process of user code


class Interrupted(BaseException):
    """Raised inside a user's function to stop it, when it has timed out or the run is ending."""


class NeedsMainThread(BaseException):
    """Raised when user code installs a SIGALRM handler outside the main thread.

    It derives from `BaseException`, so that a reward function's `except Exception: return 0` cannot hide it.
    """


class SerialExecutor:
    """Runs submitted functions in order on one thread: a new one (`start`) or the calling one (`run`)."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self.wait: Callable[[Callable[[], Any]], Any] = lambda get: get()  # how the thread waits for work

    def start(self) -> "SerialExecutor":
        threading.Thread(target=self.run, daemon=True).start()
        return self

    def run(self) -> None:
        for work in iter(lambda: self.wait(self._queue.get), None):
            work()
            del work  # it may hold the last reference to an environment instance

    def submit(self, work: Callable[[], object]) -> None:
        self._queue.put(work)

    def when_idle(self) -> threading.Event:
        """Return an event that is set once all work submitted so far has run."""
        idle = threading.Event()
        self.submit(idle.set)
        return idle

    def shutdown(self) -> None:
        """Let the thread exit after the work submitted so far. Does not wait for it."""
        self._queue.put(None)


def run_and_wait(work: Callable[[], Any], submit: Callable[[Callable[[], None]], None]) -> Any:
    """Hand `work` to another thread through `submit`, and return its result or raise its exception."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    submit(run)
    return future.result()


class EventLoop:
    """The one asyncio event loop on which all async user code runs.

    It lasts for the whole run, because async clients and locks stay bound to the loop that first used them.
    `select_gpu` sets the thread's CUDA device, and is called before each submitted awaitable.
    """

    def __init__(self, select_gpu: Callable[[], None]) -> None:
        self.select_gpu = select_gpu
        self._has_thread = False

    @cached_property
    def _loop(self) -> Any:
        import asyncio

        return asyncio.new_event_loop()

    def start(self) -> None:
        """Run the loop on a thread of its own, so that it keeps going while synchronous functions run."""

        def run(loop: Any) -> None:
            while True:
                # Restart the loop if an asyncio task stops it by raising one of these. The task's caller
                # still gets the exception.
                with suppress(SystemExit, KeyboardInterrupt):
                    loop.run_forever()

        threading.Thread(target=run, args=[self._loop], daemon=True).start()
        self._has_thread = True

    def run_when_idle(self, executor: SerialExecutor) -> Any:
        """Run the loop on the executor's thread whenever that has no other work. Return the asyncio loop."""
        import asyncio

        def wait(get_work: Callable[[], Any]) -> Any:
            work: Future[Any] = Future()
            threading.Thread(target=lambda: work.set_result(get_work()), daemon=True).start()
            arrived = asyncio.wrap_future(work, loop=self._loop)
            while not arrived.done():
                # As in `start`. A `RuntimeError` means that user code has stopped the loop.
                with suppress(SystemExit, KeyboardInterrupt, Interrupted, RuntimeError):
                    self._loop.run_until_complete(arrived)
            return work.result()

        executor.wait = wait
        return self._loop

    def run_until_complete(self, awaitable: Awaitable[Any]) -> Any:
        if self._has_thread:
            return self.submit(awaitable).result()
        return self._loop.run_until_complete(awaitable)

    def submit(self, awaitable: Awaitable[Any]) -> Future[Any]:
        import asyncio

        async def run() -> Any:
            self.select_gpu()
            return await awaitable

        return asyncio.run_coroutine_threadsafe(run(), self._loop)

    def call_later(self, seconds: float, function: Callable[[], None]) -> None:
        """Call `function` on the event loop after `seconds`, unless user code blocks the loop for ever."""
        self._loop.call_soon_threadsafe(self._loop.call_later, seconds, function)


class CallInterrupter:
    """Lets another thread stop a running reward function or environment method.

    Run that function inside `sync_scope` or `async_scope`.
    """

    def __init__(self) -> None:
        self.interrupted = False
        self._lock = threading.Lock()
        self._thread_id: int | None = None  # set while the call is in `sync_scope`
        self._task: Any = None  # set while the call is in `async_scope`

    @contextmanager
    def sync_scope(self) -> Iterator[None]:
        """Within this block, `interrupt` raises `Interrupted` in the current thread."""
        with self._lock:
            if self.interrupted:
                raise Interrupted
            self._thread_id = threading.get_ident()
        try:
            yield
        finally:
            with self._lock:
                self._thread_id = None

    @contextmanager
    def async_scope(self) -> Iterator[None]:
        """Within this block, `interrupt` cancels the current asyncio task."""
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
        """Stop the user's function, by raising `Interrupted` in its thread or cancelling its asyncio task.

        Calling this again does nothing. Return True if the function runs on a thread other than the main one.
        The caller can then leave that thread behind if the function does not stop.
        """
        with self._lock:
            if self.interrupted:
                return False
            self.interrupted = True
            if self._task:
                self._task.get_loop().call_soon_threadsafe(self._task.cancel)
            if not self._thread_id:
                return False
            thread_id = ctypes.c_ulong(self._thread_id)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(Interrupted))
            if self._thread_id == threading.main_thread().ident:
                signal.pthread_kill(self._thread_id, WAKE_SIGNAL)
                return False
            return True


def install_wake_handler() -> None:
    """Make it possible to interrupt the main thread while it sleeps or waits.

    A thread receives `Interrupted` only when it next runs Python code, and a signal handler is such code.
    """
    signal.signal(WAKE_SIGNAL, lambda *_: None)


def survive_sigterm() -> None:
    """Ignore SIGTERM in this process, but not in its children.

    Slurm sends SIGTERM to every process of a job, and this one must live on to close the users' environments.
    """

    def mask(how: int) -> None:
        signal.pthread_sigmask(how, [signal.SIGTERM])

    def restore() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        mask(signal.SIG_UNBLOCK)

    signal.signal(signal.SIGTERM, lambda *_: None)  # unlike SIG_IGN, a handler is not inherited through exec
    # Block SIGTERM around a fork, so that a child cannot ignore one before `restore` resets the handler.
    os.register_at_fork(
        before=lambda: mask(signal.SIG_BLOCK),
        after_in_parent=lambda: mask(signal.SIG_UNBLOCK),
        after_in_child=restore,
    )


def refuse_alarms_on_threads() -> None:
    """Patch `signal.signal` to raise `NeedsMainThread` for SIGALRM outside the main thread.

    Python raises a `ValueError` there, which a reward function's `except Exception` would swallow.
    """
    install = signal.signal

    def guarded(signalnum: Any, handler: Any) -> Any:
        if signalnum == signal.SIGALRM and threading.current_thread() is not threading.main_thread():
            raise NeedsMainThread("signal.alarm (used by math-verify, for one) works only on the main thread")
        return install(signalnum, handler)

    signal.signal = guarded
