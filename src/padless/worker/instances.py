"""The environment's instances, one an episode, and the calls of their methods."""

import inspect
import random
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from padless.worker import serialization
from padless.worker.env_definition import EnvDefinition
from padless.worker.protocol import CallArguments, CallKind, CallReporter, InstanceSettings
from padless.worker.seeding import CURRENT_EPISODE
from padless.worker.threads import CallInterrupter, EventLoop, SerialExecutor, refuse_alarms_on_threads

UNWIND_SECONDS = 0.5  # for an interrupted call to end, before its instance goes on without it
CLOSE = CallArguments({}, [])


@dataclass(eq=False)
class EnvInstance:
    value: Any = None
    constructed: Future[None] = field(default_factory=Future)  # done once that is over, even if it failed
    thread: SerialExecutor | None = (
        None  # the same for all its plain calls: a sqlite connection works on no other
    )
    generator: random.Random | None = None  # once it has called `random.seed`

    def end_construction(self) -> None:
        with suppress(InvalidStateError):
            self.constructed.set_result(None)

    def end_thread(self) -> None:
        thread, self.thread = self.thread, None
        if thread:
            thread.end()


@dataclass
class _RunningCall:
    """One call of a method or a tool."""

    number: int  # negative if the trainer has not asked for it
    instance: EnvInstance
    name: str
    call: CallArguments
    role: CallKind
    stopper: CallInterrupter = field(default_factory=CallInterrupter)
    # Only the time limit stops a constructor, since half an instance cannot be closed.
    constructor_stopper: CallInterrupter = field(default_factory=CallInterrupter)
    started: float = 0.0
    ended: threading.Event = field(default_factory=threading.Event)


class InstanceRunner:
    """Async methods run on the event loop, and plain ones on threads. `call` waits for neither."""

    def __init__(
        self,
        definition: EnvDefinition,
        settings: InstanceSettings,
        main: SerialExecutor,
        loop: EventLoop,
        reports: CallReporter,
        prepare: Callable[[], None],
    ) -> None:
        self._definition, self._loop, self._reports, self._prepare = definition, loop, reports, prepare
        self._main, self._limit = main if settings.main_thread else None, settings.max_characters
        refuse_alarms_on_threads()
        self._instances: dict[int, EnvInstance] = {}  # whoever pops one closes it, so that happens once
        self._calls: dict[int, _RunningCall] = {}  # whoever pops one answers for it

    @property
    def use_main_thread(self) -> bool:
        return self._main is not None

    def __getitem__(self, handle: int) -> EnvInstance:
        if handle not in self._instances:
            raise LookupError("the episode's environment has been released")
        return self._instances[handle]

    def call(self, number: int, handle: int, name: str, call: CallArguments, role: CallKind) -> None:
        if role == "reset":
            self._instances[handle] = EnvInstance()
        if role == "close" and handle not in self._instances:  # it has been closed before
            self._reports.send("returned", number, (None, 0.0))
            return
        instance = self._instances.pop(handle) if role == "close" else self[handle]
        self._calls[number] = running = _RunningCall(number, instance, name, call, role)
        if role == "close":
            instance.constructed.add_done_callback(lambda _: self._start(running))
        else:
            self._start(running)

    def put(self, instance: EnvInstance, work: Callable[[], object]) -> None:
        """Runs plain code on the instance's thread. An async instance has one only while that takes."""
        if thread := self._main or instance.thread:
            thread.put(work)
        elif self._definition.needs_thread:
            instance.thread = SerialExecutor().start()
            instance.thread.put(work)
        else:
            threading.Thread(target=work, daemon=True).start()

    def interrupt(self, number: int) -> None:
        if not (running := self._calls.get(number)):
            return
        leave_behind = partial(self._leave_behind, number)
        if running.stopper.interrupt() | running.constructor_stopper.interrupt():
            timer = threading.Timer(UNWIND_SECONDS, leave_behind)
            timer.daemon = True
            timer.start()
        elif running.stopper.is_awaiting:
            self._loop.call_later(UNWIND_SECONDS, leave_behind)

    def close_all(self) -> None:
        """Interrupts the episodes' calls, and then starts to close their instances."""
        calls = [each for each in list(self._calls.values()) if each.role != "close"]
        # A `reset` may have opened a session that it is about to store, for `close` to find.
        _wait([each.ended for each in calls if each.role == "reset"], UNWIND_SECONDS)
        for running in calls:
            running.stopper.interrupt()
        _wait([each.ended for each in calls], UNWIND_SECONDS)
        constructed = [each for each in self._instances.values() if each.constructed.done()]
        idle = {each: thread.when_idle() for each in constructed if (thread := each.thread)}
        _wait(list(idle.values()), UNWIND_SECONDS)
        for handle, instance in list(self._instances.items()):
            if instance in idle and not idle[instance].is_set():
                instance.end_thread()  # a call or a reward is stuck on it
            self.call(-1 - handle, handle, "close", CLOSE, "close")

    def wait_until_closed(self, seconds: float) -> None:
        closing = [each.ended for each in list(self._calls.values()) if each.role == "close"]
        _wait(closing, seconds)

    def _start(self, running: _RunningCall) -> None:
        if running.role != "reset" and running.name in self._definition.async_names:
            self._loop.submit(self._run_async(running))
        elif running.role in ("reset", "close") and self._definition.factory is None:
            self._run_plain(running)  # a list of tools has nothing to make or close
        else:  # a constructor is plain, even if `reset` is async
            if not (self._main or self._definition.needs_thread):
                self._begin(running)  # here, or threads would pile up while the pipe to the trainer is full
            self.put(running.instance, partial(self._run_plain, running))

    def _run_plain(self, running: _RunningCall) -> None:
        self._begin(running)
        token = CURRENT_EPISODE.set(running.instance)
        try:
            if running.role == "reset":
                self._construct(running)
            with running.stopper.plain_code():
                self._prepare()
                result = self._invoke(running)
                if not inspect.isawaitable(result):
                    result = self._to_send(running, result)
        except BaseException as error:
            self._end(running, error=error)
        else:
            if inspect.isawaitable(result):
                self._loop.submit(self._run_async(running, result))
            else:
                self._end(running, result)
        finally:
            CURRENT_EPISODE.reset(token)

    async def _run_async(self, running: _RunningCall, begun: Awaitable[Any] | None = None) -> None:
        """`begun` is what a plain call has returned."""
        self._begin(running)
        CURRENT_EPISODE.set(running.instance)  # for this task alone
        try:
            with running.stopper.async_code():
                result = begun or self._invoke(running)
                result = self._to_send(running, await result if inspect.isawaitable(result) else result)
        except GeneratorExit:
            raise  # the process is ending
        except BaseException as error:
            self._end(running, error=error)
        else:
            self._end(running, result)

    def _begin(self, running: _RunningCall) -> None:
        if not running.started:
            self._reports.send("started", running.number)
            running.started = time.monotonic()

    def _construct(self, running: _RunningCall) -> None:
        try:
            if self._definition.factory is not None and not running.stopper.interrupted:
                with running.constructor_stopper.plain_code():
                    self._prepare()
                    running.instance.value = self._definition.factory()
        finally:
            running.instance.end_construction()

    def _invoke(self, running: _RunningCall) -> Any:
        definition, instance = self._definition, running.instance
        if running.role == "reset" and definition.factory is None:
            return None
        if running.role == "close" and (instance.value is None or not definition.has_close):
            return None
        listed = definition.functions.get(running.name) if running.role == "tool" else None
        return running.call.on(listed or getattr(instance.value, running.name))

    def _to_send(self, running: _RunningCall, result: Any) -> Any:
        return serialization.serialize_result(result, running.role, self._limit)

    def _end(self, running: _RunningCall, result: Any = None, error: BaseException | None = None) -> None:
        seconds, instance = time.monotonic() - running.started, running.instance
        answer: tuple[str, Any] = "returned", (result, seconds)
        if error:
            failure = self._reports.failure(error)
            message = serialization.limit_length(self._limit, failure.message)
            answer = "failed", failure._replace(message=message, seconds=seconds)

        def finish() -> None:
            if running.role == "close":
                instance.value = None
                instance.end_thread()
            if self._calls.pop(running.number, None):
                event = "stopped" if running.stopper.interrupted else answer[0]
                self._reports.send(event, running.number, answer[1])
            running.ended.set()

        if running.role == "close" and (thread := self._main or instance.thread):
            thread.put(finish)  # so that it is freed where it was made
        else:
            finish()

    def _leave_behind(self, number: int) -> None:
        """The call is waiting in compiled code, or has caught the interruption."""
        if running := self._calls.pop(number, None):
            if not running.stopper.is_awaiting:
                running.instance.end_thread()
            running.instance.end_construction()
            self._reports.send("stopped", number)
            running.ended.set()


def _wait(events: list[threading.Event], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for event in events:
        event.wait(min(max(0, deadline - time.monotonic()), threading.TIMEOUT_MAX))
