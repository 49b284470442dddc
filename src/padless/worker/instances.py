"""Creates an object of the user's environment class per episode, runs its methods, and closes it once."""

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

from padless.worker.env_definition import EnvDefinition
from padless.worker.protocol import (
    NO_ARGUMENTS,
    CallArguments,
    CallKind,
    CallReporter,
    InstanceSettings,
    limit_length,
    serialize_result,
)
from padless.worker.seeding import CURRENT_EPISODE
from padless.worker.threads import CallInterrupter, EventLoop, SerialExecutor, refuse_alarms_on_threads

UNWIND_SECONDS = 0.5  # how long an interrupted call may take to stop before it is abandoned


@dataclass(eq=False)
class EnvInstance:
    """One episode's environment object, with the thread and the random generator that belong to it."""

    env: Any = None  # the user's object, between construction and closing
    constructed: Future[None] = field(default_factory=Future)  # done once the constructor returned or raised
    # All synchronous calls use one thread, since a sqlite connection, say, works only on its own thread.
    executor: SerialExecutor | None = None
    generator: random.Random | None = None  # set when the episode calls `random.seed`

    def mark_constructed(self) -> None:
        with suppress(InvalidStateError):
            self.constructed.set_result(None)

    def release_thread(self) -> None:
        executor, self.executor = self.executor, None
        if executor:
            executor.shutdown()


@dataclass
class _RunningCall:
    """One call of an environment's method or tool."""

    call_id: int  # negative for a `close` that the worker started by itself
    instance: EnvInstance
    name: str
    arguments: CallArguments
    kind: CallKind
    interrupter: CallInterrupter = field(default_factory=CallInterrupter)
    # Separate from `interrupter`, so that shutdown lets a constructor finish: a half-built object cannot be
    # closed.
    constructor_interrupter: CallInterrupter = field(default_factory=CallInterrupter)
    start_time: float = 0.0
    ended: threading.Event = field(default_factory=threading.Event)


class InstanceRunner:
    """Holds the episodes' environment objects, and runs their methods on the event loop or on threads."""

    def __init__(
        self,
        definition: EnvDefinition,
        settings: InstanceSettings,
        main_executor: SerialExecutor,
        loop: EventLoop,
        reporter: CallReporter,
    ) -> None:
        self._definition = definition
        self._main_executor = main_executor if settings.main_thread else None
        self._max_characters = settings.max_characters
        self._loop = loop
        self._reporter = reporter
        self._select_gpu = loop.select_gpu
        # `dict.pop` is atomic. Only the thread that pops an environment closes it, and only the thread that
        # pops a call reports its result, so each happens once.
        self._instances: dict[int, EnvInstance] = {}  # by handle
        self._calls: dict[int, _RunningCall] = {}  # by call id
        refuse_alarms_on_threads()

    @property
    def uses_main_thread(self) -> bool:
        return self._main_executor is not None

    def __getitem__(self, handle: int) -> EnvInstance:
        if handle not in self._instances:
            raise LookupError("the episode's environment object has already been closed")
        return self._instances[handle]

    def call(self, call_id: int, handle: int, name: str, arguments: CallArguments, kind: CallKind) -> None:
        """Start a method or tool of the environment object with the id `handle`, without waiting for it."""
        if kind == "reset":
            self._instances[handle] = EnvInstance()
        if kind == "close" and handle not in self._instances:  # already closed
            self._reporter.send("returned", call_id, (None, 0.0))
            return
        instance = self._instances.pop(handle) if kind == "close" else self[handle]
        self._calls[call_id] = call = _RunningCall(call_id, instance, name, arguments, kind)
        if kind == "close":
            instance.constructed.add_done_callback(lambda _: self._start(call))
        else:
            self._start(call)

    def submit(self, instance: EnvInstance, work: Callable[[], object]) -> None:
        """Queue `work` on the thread that runs this environment object's synchronous methods.

        If the class is fully async and so has no such thread, a temporary one is started.
        """
        if executor := self._main_executor or instance.executor:
            executor.submit(work)
        elif self._definition.needs_thread:
            instance.executor = SerialExecutor().start()
            instance.executor.submit(work)
        else:
            threading.Thread(target=work, daemon=True).start()

    def interrupt(self, call_id: int) -> None:
        """Interrupt a timed-out environment method or tool. Give up on it after `UNWIND_SECONDS`."""
        call = self._calls.get(call_id)
        if not call:
            return
        abandon = partial(self._abandon, call_id)
        method_is_on_thread = call.interrupter.interrupt()
        constructor_is_on_thread = call.constructor_interrupter.interrupt()
        if method_is_on_thread or constructor_is_on_thread:
            timer = threading.Timer(UNWIND_SECONDS, abandon)
            timer.daemon = True
            timer.start()
        elif call.interrupter.is_awaiting:
            self._loop.call_later(UNWIND_SECONDS, abandon)

    def close_all(self) -> None:
        """Interrupt all running environment methods and tools, and then start each environment's `close`."""
        calls = [call for call in list(self._calls.values()) if call.kind != "close"]
        # Let running `reset` calls finish first: one may have opened a resource and not yet stored it for
        # `close`.
        _wait_for_all([call.ended for call in calls if call.kind == "reset"], UNWIND_SECONDS)
        for call in calls:
            call.interrupter.interrupt()
        _wait_for_all([call.ended for call in calls], UNWIND_SECONDS)
        constructed = [instance for instance in self._instances.values() if instance.constructed.done()]
        idle = {instance: executor.when_idle() for instance in constructed if (executor := instance.executor)}
        _wait_for_all(list(idle.values()), UNWIND_SECONDS)
        for handle, instance in list(self._instances.items()):
            if instance in idle and not idle[instance].is_set():
                instance.release_thread()  # a call or a reward function is stuck on it
            self.call(-1 - handle, handle, "close", NO_ARGUMENTS, "close")

    def wait_until_closed(self, seconds: float) -> None:
        _wait_for_all([call.ended for call in list(self._calls.values()) if call.kind == "close"], seconds)

    def _start(self, call: _RunningCall) -> None:
        if call.kind != "reset" and call.name in self._definition.async_names:
            self._loop.submit(self._run_async(call))
        elif call.kind in ("reset", "close") and self._definition.factory is None:
            self._run_sync(call)  # a list of tools has nothing to construct or close
        else:  # an async `reset` comes here too, because its constructor is synchronous
            if not (self._main_executor or self._definition.needs_thread):
                # Send "started" before creating the thread. If the pipe is full, this blocks here, so waiting
                # threads do not pile up.
                self._report_start(call)
            self.submit(call.instance, partial(self._run_sync, call))

    def _run_sync(self, call: _RunningCall) -> None:
        self._report_start(call)
        token = CURRENT_EPISODE.set(call.instance)
        try:
            if call.kind == "reset":
                self._construct(call)
            with call.interrupter.sync_scope():
                self._select_gpu()
                result = self._invoke(call)
                if not inspect.isawaitable(result):
                    result = serialize_result(result, call.kind, self._max_characters)
        except BaseException as error:
            self._report_end(call, error=error)
        else:
            if inspect.isawaitable(result):
                self._loop.submit(self._run_async(call, result))
            else:
                self._report_end(call, result)
        finally:
            CURRENT_EPISODE.reset(token)

    async def _run_async(self, call: _RunningCall, awaitable: Awaitable[Any] | None = None) -> None:
        """Run an environment's async method, or await the `awaitable` that a synchronous one has returned."""
        self._report_start(call)
        CURRENT_EPISODE.set(call.instance)  # each task has its own copy of the variable
        try:
            with call.interrupter.async_scope():
                result = awaitable or self._invoke(call)
                if inspect.isawaitable(result):
                    result = await result
                result = serialize_result(result, call.kind, self._max_characters)
        except GeneratorExit:
            raise  # the process is exiting
        except BaseException as error:
            self._report_end(call, error=error)
        else:
            self._report_end(call, result)

    def _construct(self, call: _RunningCall) -> None:
        try:
            if self._definition.factory is not None and not call.interrupter.interrupted:
                with call.constructor_interrupter.sync_scope():
                    self._select_gpu()
                    call.instance.env = self._definition.factory()
        finally:
            call.instance.mark_constructed()

    def _invoke(self, call: _RunningCall) -> Any:
        definition, env = self._definition, call.instance.env
        if call.kind == "reset" and definition.factory is None:
            return None
        if call.kind == "close" and (env is None or not definition.has_close):
            return None
        tool_function = definition.tool_functions.get(call.name) if call.kind == "tool" else None
        return call.arguments.apply(tool_function or getattr(env, call.name))

    def _report_start(self, call: _RunningCall) -> None:
        if not call.start_time:
            self._reporter.send("started", call.call_id)
            call.start_time = time.monotonic()

    def _report_end(self, call: _RunningCall, result: Any = None, error: BaseException | None = None) -> None:
        """Send the result or error of an environment method or tool to the trainer.

        If the method was `close`, the environment object is freed first.
        """
        seconds, instance = time.monotonic() - call.start_time, call.instance
        content: Any
        if error:
            info = self._reporter.describe_error(error)
            message = limit_length(info.message, self._max_characters)
            event, content = "failed", info._replace(message=message, seconds=seconds)
        else:
            event, content = "returned", (result, seconds)

        def finish() -> None:
            if call.kind == "close":
                instance.env = None
                instance.release_thread()
            if self._calls.pop(call.call_id, None):
                was_interrupted = call.interrupter.interrupted
                self._reporter.send("stopped" if was_interrupted else event, call.call_id, content)
            call.ended.set()

        executor = self._main_executor or instance.executor
        if call.kind == "close" and executor:
            executor.submit(finish)  # so that the object is freed on the thread that constructed it
        else:
            finish()

    def _abandon(self, call_id: int) -> None:
        """Stop waiting for an environment method that timed out and then ignored being interrupted.

        It may be in compiled code, or have caught the exception. It is left running on its thread, and the
        environment object's next method gets a new thread.
        """
        if call := self._calls.pop(call_id, None):
            if not call.interrupter.is_awaiting:
                call.instance.release_thread()
            call.instance.mark_constructed()
            self._reporter.send("stopped", call_id)
            call.ended.set()


def _wait_for_all(events: list[threading.Event], seconds: float) -> None:
    """Wait until all events are set, but for no more than `seconds` in total."""
    deadline = time.monotonic() + seconds
    for event in events:
        event.wait(min(max(0, deadline - time.monotonic()), threading.TIMEOUT_MAX))
