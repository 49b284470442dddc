"""Runs the user's agent function once per episode, times it, and ends the processes that it started.

A plain function gets a thread per episode. Async functions share one event loop on the main thread, as under
`asyncio.run`, so that they can share clients and locks, and so that a signal can interrupt one that blocks.
"""

import asyncio
import inspect
import math
import random
import signal
import sys
import threading
import time
import weakref
from collections.abc import Awaitable, Callable
from contextvars import Context
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from padless.paths import raise_open_file_limit
from padless.worker.env_definition import InvalidEnvironment
from padless.worker.processes import OWNER, EpisodeProcesses, TaggedProcesses
from padless.worker.protocol import (
    CallArguments,
    CallReporter,
    EnvInterface,
    InstanceSettings,
    describe_parameters,
    serialize_result,
)
from padless.worker.seeding import CURRENT_EPISODE
from padless.worker.threads import (
    WAKE_SIGNAL,
    CallInterrupter,
    EventLoop,
    Interrupted,
    SerialExecutor,
    refuse_alarms_on_threads,
)

TICK_SECONDS = 0.05  # how often the agents' clocks advance
UNWIND_SECONDS = (
    0.5  # after this, an interrupted agent's processes are ended, since it may be waiting for one
)
CLEANUP_SECONDS = 5  # how long an interrupted agent's `finally` blocks may take before it is left behind
BLOCKING_TICKS = 10  # an agent that holds the event loop this long during a model call gets a warning
BLOCKING_WARNING = (
    "run() is async, but blocks while it waits for the model, so its episodes take turns. "
    "Use an async client such as AsyncOpenAI, or make run() a plain function."
)


def describe_agent(module: ModuleType) -> EnvInterface:
    """Validate the signature of the module's `run` function, and return its parameters."""
    run = vars(module).get("run")
    if not callable(run) or inspect.isclass(run):
        raise InvalidEnvironment("must define a function run(base_url, api_key, ...), plain or async")
    if inspect.isgeneratorfunction(run) or inspect.isasyncgenfunction(run):
        raise InvalidEnvironment("must have run() return its reward, not yield it")
    signature = inspect.signature(run)
    missing = [f"`{name}`" for name in ("base_url", "api_key") if name not in signature.parameters]
    if missing and not any(each.kind == each.VAR_KEYWORD for each in signature.parameters.values()):
        raise InvalidEnvironment(
            f"must have run() take {' and '.join(missing)}, or the agent cannot reach the model in "
            "training. Pass both to its client, as in OpenAI(base_url=base_url, api_key=api_key)"
        )
    return EnvInterface(None, describe_parameters(signature), False, [])


@dataclass(eq=False)
class _AgentRun:
    """One episode's call of the agent function."""

    call_id: int
    timeout: float
    api_key: str
    processes: EpisodeProcesses = field(default_factory=EpisodeProcesses)
    interrupter: CallInterrupter = field(default_factory=CallInterrupter)
    generator: random.Random | None = None  # set when the agent calls `random.seed`
    has_started: bool = False
    model_calls: int = 0  # that have not been answered yet
    seconds: float = 0.0  # that count towards the timeout
    interrupted_at: float = math.inf  # on the monotonic clock
    earlier_processes: TaggedProcesses | None = (
        None  # those from before the interrupt, and not its clean-up's
    )
    is_ending_earlier: bool = False


class AgentRunner:
    """Runs the agent function for many episodes at once, and enforces their timeouts.

    The clocks are kept here and not in the trainer, because only here is it known whose code holds the event
    loop. So the trainer gets no `started` event, but a heartbeat that shows the subprocess is not stuck.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        settings: InstanceSettings,
        main_executor: SerialExecutor,
        loop: EventLoop,
        reporter: CallReporter,
    ) -> None:
        self._function, self._settings, self._reporter = function, settings, reporter
        self._main_executor, self._select_gpu = main_executor, loop.select_gpu
        self._loop: asyncio.AbstractEventLoop = loop.run_when_idle(main_executor)
        # By API key. `dict.pop` is atomic, and only the thread that pops a run reports its end.
        self._runs: dict[str, _AgentRun] = {}
        self._unreported: set[_AgentRun] = set()  # also has those whose processes are being ended
        self._task_owners: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._interrupt_lock = threading.Lock()
        self._holder: Any = None  # the asyncio task that was running at the last tick
        self._ticks_blocked = 0  # for which that task has run while it waited for the model
        self._blocker: Any = None  # the asyncio task that the next wake signal interrupts

        self._loop.set_task_factory(self._create_task)
        signal.signal(WAKE_SIGNAL, self._interrupt_blocker)
        refuse_alarms_on_threads()
        raise_open_file_limit()
        threading.Thread(target=self._keep_time, daemon=True).start()

    def start(self, call_id: int, arguments: CallArguments, timeout: float | None) -> None:
        """Start the agent function for one episode, without waiting for it."""
        run = _AgentRun(call_id, timeout or math.inf, arguments.arguments["api_key"])
        self._runs[run.api_key] = run
        self._unreported.add(run)
        context = Context()
        context.run(CURRENT_EPISODE.set, run)
        context.run(OWNER.set, run.processes)

        def call() -> None:
            context.run(self._call, run, arguments)

        if inspect.iscoroutinefunction(self._function):
            call()  # this only creates the coroutine
        elif self._settings.main_thread:
            self._main_executor.submit(call)
        else:
            try:
                threading.Thread(target=call, daemon=True).start()
            except RuntimeError as error:  # the system allows no more threads
                self._end(run, "failed", self._reporter.describe_error(error))

    def count_model_calls(self, api_key: str, change: int) -> None:
        if run := self._runs.get(api_key):
            run.model_calls += change

    def close_all(self) -> None:
        """Interrupt all agents. Each one's processes are ended once it has stopped."""
        for run in list(self._runs.values()):
            self._interrupt(run)

    def wait_until_closed(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._unreported and time.monotonic() < deadline:
            time.sleep(TICK_SECONDS)

    def _call(self, run: _AgentRun, arguments: CallArguments) -> None:
        try:
            with run.interrupter.sync_scope():
                run.has_started = True
                self._select_gpu()
                result = arguments.apply(self._function)
            if inspect.isawaitable(result):
                run.has_started = False
                asyncio.run_coroutine_threadsafe(self._await(run, result), self._loop)
            else:
                self._end(run, "returned", self._serialize(result))
        except BaseException as error:
            self._end(run, "failed", self._reporter.describe_error(error))

    async def _await(self, run: _AgentRun, awaitable: Awaitable[Any]) -> None:
        try:
            with run.interrupter.async_scope():
                run.has_started = True
                result = self._serialize(await awaitable)
        except GeneratorExit:
            raise  # the process is exiting
        except BaseException as error:
            self._end(run, "failed", self._reporter.describe_error(error))
        else:
            self._end(run, "returned", result)

    def _serialize(self, result: Any) -> Any:
        return serialize_result(result, "run", self._settings.max_characters)

    def _end(self, run: _AgentRun, event: str, content: Any = None) -> None:
        """End the episode's processes, and then report its result to the trainer."""
        if not self._runs.pop(run.api_key, None):
            return
        if run.interrupter.interrupted:
            event, content = "stopped", None
        elif event == "returned":
            content = _hide(run.api_key, content), run.seconds
        else:
            content = content._make(_hide(run.api_key, list(content)))

        with self._interrupt_lock:
            to_end = list(filter(None, (run.processes.take(close=True), run.earlier_processes)))

        def report() -> None:
            for processes in to_end:
                processes.end()
            self._reporter.send(event, run.call_id, content)
            self._unreported.discard(run)

        if to_end:  # ending them takes time, which must not hold up the event loop
            threading.Thread(target=report, daemon=True).start()
        else:
            report()

    def _interrupt(self, run: _AgentRun) -> None:
        with self._interrupt_lock:
            if not run.interrupter.interrupted:
                run.earlier_processes, run.interrupted_at = run.processes.take(close=False), time.monotonic()
                run.interrupter.interrupt()

    def _keep_time(self) -> None:
        while True:
            before = time.monotonic()
            time.sleep(TICK_SECONDS)
            # Cap the elapsed time: a stall of this whole process is no one agent's fault.
            self._tick(min(time.monotonic() - before, 2 * TICK_SECONDS))

    def _tick(self, seconds: float) -> None:
        """Advance the agents' clocks, and stop those that are out of time.

        A clock stands while its agent waits for the model, or for an event loop that other code is holding.
        """
        holder = self._watch_loop()
        # The loop does not run while a reward function has the main thread.
        loop_is_held = (holder and holder.api_key in self._runs) or not self._loop.is_running()

        runs = list(self._runs.values())
        for run in runs:
            is_held_up = loop_is_held and run.interrupter.is_awaiting and run is not holder
            if run.has_started and not (run.model_calls or is_held_up):
                run.seconds += seconds
            if run.seconds > run.timeout:
                self._interrupt(run)
            since_interrupt = time.monotonic() - run.interrupted_at
            if since_interrupt > UNWIND_SECONDS and run.earlier_processes and not run.is_ending_earlier:
                run.is_ending_earlier = True
                threading.Thread(target=run.earlier_processes.end, daemon=True).start()
            if since_interrupt > CLEANUP_SECONDS:
                self._end(run, "stopped")
        if any(run.has_started for run in runs):  # if none can start, the main thread is stuck
            self._reporter.send("alive", -1)

    def _watch_loop(self) -> _AgentRun | None:
        """Return the agent whose code holds the event loop, and interrupt it if it is out of time."""
        task = asyncio.current_task(self._loop)
        holder = self._task_owners.get(task) if task else None
        if holder and task is self._holder and holder.interrupter.interrupted:
            self._blocker = task  # cancelling has not stopped it, since it does not await
            signal.pthread_kill(threading.main_thread().ident or 0, WAKE_SIGNAL)
        if self._ticks_blocked < BLOCKING_TICKS:
            is_blocking = holder and holder.model_calls and task is self._holder
            self._ticks_blocked = self._ticks_blocked + 1 if is_blocking else 0
            if self._ticks_blocked == BLOCKING_TICKS:
                print(BLOCKING_WARNING, file=sys.stderr)
        self._holder = task
        return holder

    def _create_task(self, loop: Any, coroutine: Any, **options: Any) -> Any:
        task = asyncio.Task(coroutine, loop=loop, **options)
        self._task_owners[task] = CURRENT_EPISODE.get()
        return task

    def _interrupt_blocker(self, *_: Any) -> None:
        blocker, self._blocker = self._blocker, None
        if blocker and blocker is asyncio.current_task(self._loop):
            raise Interrupted


def _hide(secret: str, value: Any) -> Any:
    """Replace `secret` in a nested value's strings. An error that quotes a command line may have the key."""
    if isinstance(value, dict):
        return {key: _hide(secret, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_hide(secret, item) for item in value]
    return value.replace(secret, "***") if isinstance(value, str) else value
