"""The environment's instances, one an episode, and the calls of their methods."""

import inspect
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from padless.worker.contract import Definition
from padless.worker.files import plain
from padless.worker.protocol import Call, Foreign
from padless.worker.reports import Reports
from padless.worker.threads import Interruptible, Loop, Thread, refuse_alarms_on_threads

UNWIND_SECONDS = 0.5  # for an interrupted call to leave its thread, before the instance gets another
FREE_SECONDS = 1  # for all instances' destructors, at the end


class Instance:
    def __init__(self, thread: Thread) -> None:
        self.thread = thread  # the same for all its calls: a sqlite connection works on no other
        self.value: Any = None


class Instances:
    def __init__(
        self,
        definition: Definition,
        concurrency: int,
        main: Thread,
        loop: Loop,
        reports: Reports,
        prepare: Callable[[], None],
    ) -> None:
        self._definition, self._loop, self._reports, self._prepare = definition, loop, reports, prepare
        self._main = main if concurrency == 1 else None  # for code that needs the main thread
        refuse_alarms_on_threads()
        self._slots = threading.Semaphore(concurrency)
        self._instances: dict[int, Instance] = {}
        self._calls: dict[int, tuple[Interruptible, Instance]] = {}  # whoever pops one answers for it

    def __getitem__(self, handle: int) -> Instance:
        if handle not in self._instances:
            raise LookupError("the episode's environment has been released")
        return self._instances[handle]

    def call(self, number: int, handle: int, name: str, call: Call, role: str) -> None:
        """`role` is `first`, which makes the instance, `tool` or `method`."""
        if role == "first":
            self._instances[handle] = Instance(self._main or Thread().start())
        instance, running = self[handle], Interruptible()
        self._calls[number] = running, instance
        instance.thread.put(partial(self._run, number, running, instance, name, call, role))

    def interrupt(self, number: int) -> None:
        if (found := self._calls.get(number)) and found[0].interrupt():
            timer = threading.Timer(UNWIND_SECONDS, self._leave_behind, [number])
            timer.daemon = True
            timer.start()

    def release(self, handle: int) -> None:
        if instance := self._instances.pop(handle, None):
            instance.thread.put(partial(setattr, instance, "value", None))  # freed where it was made
            if not self._main:
                instance.thread.end()

    def release_all(self) -> None:
        freed, handles = threading.Semaphore(0), list(self._instances)
        for handle in handles:
            thread = self[handle].thread
            thread.put(partial(setattr, self._instances.pop(handle), "value", None))
            thread.put(freed.release)
        deadline = time.monotonic() + FREE_SECONDS
        for _ in () if self._main else handles:
            freed.acquire(timeout=max(0, deadline - time.monotonic()))

    def _run(
        self, number: int, running: Interruptible, instance: Instance, name: str, call: Call, role: str
    ) -> None:
        self._slots.acquire()
        self._reports.send("started", number)
        start = time.monotonic()
        try:
            with running.plain_code():
                self._prepare()
                result = self._invoke(instance, name, call, role)
            if inspect.isawaitable(result):
                result = running.awaiting(self._loop, result)
            with running.plain_code():
                result = _tool_result(result) if role == "tool" else plain(result, _foreign)
            answer: tuple[str, Any] = "returned", (result, time.monotonic() - start)
        except BaseException as error:
            answer = "failed", self._reports.failure(error)._replace(seconds=time.monotonic() - start)
        if self._calls.pop(number, None):
            self._slots.release()
            self._reports.send("stopped" if running.interrupted else answer[0], number, answer[1])

    def _invoke(self, instance: Instance, name: str, call: Call, role: str) -> Any:
        if role == "first":
            if self._definition.factory is None:
                return None
            instance.value = self._definition.factory()
        listed = self._definition.functions.get(name) if role == "tool" else None
        return call.on(listed or getattr(instance.value, name))

    def _leave_behind(self, number: int) -> None:
        """The call is waiting in compiled code, or has caught the interruption."""
        with suppress(KeyError):
            _, instance = self._calls.pop(number)
            instance.thread.end()
            if instance in list(self._instances.values()):
                instance.thread = Thread().start()
            self._slots.release()
            self._reports.send("stopped", number)


def _tool_result(result: Any) -> Any:
    """Text, or the blocks of a message's content."""
    is_blocks = isinstance(result, list) and all(
        isinstance(each, dict) and each.get("type") in ("text", "image") and each["type"] in each
        for each in result
    )
    return plain(result if is_blocks and result else str(result), _foreign)


def _foreign(value: Any) -> Any:
    return "".join(value) if isinstance(value, str) else Foreign(repr(value))
