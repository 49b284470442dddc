"""The worker's requests. Each public method of `WorkerServer` is one, and starts on the thread that reads them."""

import inspect
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from padless.worker.env_definition import EnvDefinition, InvalidEnvironment
from padless.worker.imports import import_file, install_import_hooks
from padless.worker.instances import InstanceRunner
from padless.worker.protocol import (
    ORPHAN_SECONDS,
    CallArguments,
    CallReporter,
    FailureReported,
    InstanceHandle,
    InstanceSettings,
    ListText,
)
from padless.worker.seeding import LibrarySetup, install_episode_generators
from padless.worker.serialization import describe_functions, to_builtin
from padless.worker.threads import (
    CallInterrupter,
    EventLoop,
    Interrupted,
    SerialExecutor,
    install_wake_handler,
    run_and_wait,
    survive_sigterm,
)


class WorkerServer:
    """Files are imported, and rewards run, on the main thread: only there can they use signals."""

    _instances: InstanceRunner

    def __init__(self, channel: Connection, gpu: int | None) -> None:
        self._channel, self._reports, self._libraries = channel, CallReporter(channel), LibrarySetup(gpu)
        self._main, self._loop = SerialExecutor(), EventLoop(self._libraries.use_gpu)
        self._modules: dict[Path, Any] = {}
        self._reward = CallInterrupter()  # the latest call of one

    def serve(self) -> None:
        install_import_hooks()
        sys.meta_path.insert(0, self._libraries)
        threading.Thread(target=self._read, daemon=True).start()
        self._main.run()

    def load_functions(self, number: int, path: Path) -> None:
        self._answer(number, lambda: describe_functions(self._import(path)))

    def load_environment(self, number: int, path: Path, with_tools: bool, settings: InstanceSettings) -> None:
        """Answers with the `Contract`, or with why the file breaks it."""

        def load() -> Any:
            install_episode_generators()
            try:
                definition = EnvDefinition(self._import(path), with_tools, self._loop.result)
            except InvalidEnvironment as error:
                return str(error)
            install_wake_handler()
            survive_sigterm()
            self._loop.start()
            self._instances = InstanceRunner(
                definition, settings, self._main, self._loop, self._reports, self._libraries.use_gpu
            )
            return definition.contract

        self._answer(number, load)

    def call(
        self,
        first: int,
        path: Path,
        name: str,
        calls: list[CallArguments],
        concurrency: int,
        states: dict[str, Any],
    ) -> None:
        """A function of a file. The first call to fail ends the request."""

        def run() -> None:
            self._libraries.follow(states)
            function = getattr(self._modules[path], name)
            with suppress(FailureReported, Interrupted):
                if any(map(inspect.iscoroutinefunction, (function, type(function).__call__))):
                    with self._interruptible():
                        self._loop.result(self._await_all(function, first, calls, concurrency))
                else:
                    for number, call in enumerate(calls, first):
                        self._call_plain(function, number, call)

        self._main.put(run)

    def call_instance(self, number: int, *request: Any) -> None:
        with suppress(FailureReported), self._reports.failures(number):
            self._instances.call(number, *request)

    def interrupt(self, _: None, numbers: list[int]) -> None:
        for number in numbers if hasattr(self, "_instances") else ():
            self._instances.interrupt(number)

    def abandon(self, _: None = None) -> None:
        """Interrupts all calls, and starts to close all instances."""
        if hasattr(self, "_instances"):
            self._reward.interrupt()  # which may be on the thread that an instance needs
            self._instances.close_all()

    def wait_until_closed(self, number: int | None, seconds: float) -> None:
        if hasattr(self, "_instances"):
            self._instances.wait_until_closed(seconds)
        if number is not None:
            self._reports.send("returned", number)

    def leave(self, _: None = None) -> None:
        self.abandon()
        self.wait_until_closed(None, ORPHAN_SECONDS)
        self._main.end()

    def _read(self) -> None:
        try:
            while True:
                number, method, *arguments = self._channel.recv()
                getattr(self, method)(number, *arguments)
        except (EOFError, OSError):  # the trainer has died, and a `close` that prints must not fail for that
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            self.leave()
        except BaseException:  # with nobody reading, the trainer would wait in vain
            traceback.print_exc()
            os._exit(1)

    def _interruptible(self) -> AbstractContextManager[None]:
        self._reward = CallInterrupter()
        return self._reward.plain_code()

    def _answer(self, number: int, work: Callable[[], Any]) -> None:
        def run() -> None:
            self._reports.send("started", number)
            with suppress(FailureReported), self._reports.failures(number):
                self._reports.send("returned", number, work())

        self._main.put(run)

    def _import(self, path: Path) -> Any:
        if path not in self._modules:
            self._reports.files.append(str(path))
            self._modules[path] = import_file(path)
        return self._modules[path]

    def _call_plain(self, function: Callable[..., Any], number: int, call: CallArguments) -> None:
        with self._calling(number, call) as (call, outcome), self._interruptible():
            work = partial(call.on, function)
            if call.beside is None or self._instances.use_main_thread:
                outcome["result"] = work()
            else:
                outcome["result"] = run_and_wait(
                    work, partial(self._instances.put, self._instances[call.beside])
                )
            if inspect.isawaitable(outcome["result"]):  # async behind a plain decorator
                outcome["result"] = self._loop.result(outcome["result"])

    async def _await_all(
        self, function: Callable[..., Any], first: int, calls: list[CallArguments], concurrency: int
    ) -> None:
        import asyncio

        waiting = enumerate(calls, first)

        async def take_calls() -> None:
            for number, sent in waiting:
                with self._calling(number, sent) as (call, outcome):
                    outcome["result"] = await call.on(function)

        await asyncio.gather(*(take_calls() for _ in calls[:concurrency]))

    @contextmanager
    def _calling(self, number: int, call: CallArguments) -> Iterator[tuple[CallArguments, dict[str, Any]]]:
        outcome: dict[str, Any] = {"log_extra": [], "log_metric": []}
        loggers = {
            "log_extra": lambda column, values: outcome["log_extra"].append((column, values)),
            "log_metric": lambda name, value: outcome["log_metric"].append((name, value)),
        }
        self._reports.send("started", number)
        with self._reports.failures(number):
            arguments = {name: loggers.get(name, value) for name, value in call.arguments.items()}
            for name in arguments.keys() & {"environment", "environments"}:
                arguments[name] = self._live(arguments[name])
            for completion in call.arguments.get("completions", ()):
                _restore_lists(completion)
            yield call._replace(arguments=arguments), outcome
            content = to_builtin(outcome)
        self._reports.send("returned", number, content)

    def _live(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._live(each) for each in value]
        return self._instances[value.number].value if isinstance(value, InstanceHandle) else value


def _restore_lists(completion: Any) -> None:
    """As in TRL, the content of a tool's message is the list that the tool returned, if it returned one."""
    for message in completion if isinstance(completion, list) else ():
        if isinstance(message.get("content"), ListText):
            message["content"] = pickle.loads(message["content"].pickled)
