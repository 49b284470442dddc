"""The server in the subprocess for rewards and environments, which runs the trainer's requests."""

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
from typing import TYPE_CHECKING, Any

from padless.worker.env_definition import EnvDefinition, InvalidEnvironment
from padless.worker.images import ImageFetcher
from padless.worker.imports import import_file, install_import_hooks
from padless.worker.instances import InstanceRunner
from padless.worker.protocol import (
    ORPHAN_SECONDS,
    CallArguments,
    CallKind,
    CallReporter,
    FailureReported,
    InstanceHandle,
    InstanceSettings,
    ListText,
    describe_functions,
    to_builtin,
)
from padless.worker.seeding import LibrarySetup, install_episode_generators
from padless.worker.threads import (
    CallInterrupter,
    EventLoop,
    Interrupted,
    SerialExecutor,
    install_wake_handler,
    run_and_wait,
    survive_sigterm,
)

if TYPE_CHECKING:
    from padless.worker.agents import AgentRunner


class WorkerServer:
    """Serves the trainer's requests. Each names a public method, called on the thread that reads the pipe.

    Imports and reward functions are passed on to the main thread, the only one that may install signal
    handlers. A method's first argument is the id under which the trainer awaits its answer, or None if the
    trainer expects none.
    """

    def __init__(self, channel: Connection, gpu: int | None) -> None:
        self._channel = channel
        self._reporter = CallReporter(channel)
        self._images = ImageFetcher(partial(self._reporter.send, "needs_image", -1))
        self._libraries = LibrarySetup(gpu)
        self._main_executor = SerialExecutor()
        self._loop = EventLoop(self._libraries.select_gpu)
        self._modules: dict[Path, Any] = {}
        self._reward_interrupter = CallInterrupter()  # for the latest call of a reward function
        self._runner: InstanceRunner | None = None  # None until an environment is loaded
        self._agents: AgentRunner | None = None  # None until an agent is loaded

    @property
    def _instances(self) -> InstanceRunner:
        assert self._runner is not None, "no environment is loaded"
        return self._runner

    def serve(self) -> None:
        install_import_hooks()
        install_wake_handler()
        sys.meta_path.insert(0, self._libraries)
        threading.Thread(target=self._read_requests, daemon=True).start()
        self._main_executor.run()

    def load_functions(self, call_id: int, path: Path) -> None:
        """Import a file, and answer with the parameters of each function in it."""
        self._answer(call_id, lambda: describe_functions(self._import(path)))

    def load_environment(
        self, call_id: int, path: Path, with_tools: bool, settings: InstanceSettings
    ) -> None:
        """Import an environment file. Answer with its `EnvInterface`, or a string that says what is wrong."""

        def load() -> Any:
            install_episode_generators()
            try:
                definition = EnvDefinition(self._import(path), with_tools, self._loop.run_until_complete)
            except InvalidEnvironment as error:
                return str(error)
            survive_sigterm()
            self._loop.start()
            self._runner = InstanceRunner(
                definition, settings, self._main_executor, self._loop, self._reporter
            )
            return definition.interface

        self._answer(call_id, load)

    def load_agent(self, call_id: int, path: Path, settings: InstanceSettings) -> None:
        """Import an agent's file. Answer with its `EnvInterface`, or a string that says what is wrong."""

        def load() -> Any:
            # Import late: only an agent needs asyncio and psutil.
            from padless.worker.agents import AgentRunner, describe_agent
            from padless.worker.client_guard import guard_clients
            from padless.worker.processes import track_processes

            install_episode_generators()
            track_processes()
            with guard_clients():
                module = self._import(path)
            try:
                interface = describe_agent(module)
            except InvalidEnvironment as error:
                return str(error)
            survive_sigterm()
            self._agents = AgentRunner(module.run, settings, self._main_executor, self._loop, self._reporter)
            return interface

        self._answer(call_id, load)

    def run_agent(self, call_id: int, arguments: CallArguments, timeout: float | None) -> None:
        """Start the agent for one episode."""
        assert self._agents is not None, "no agent is loaded"
        with suppress(FailureReported), self._reporter.report_failure(call_id):
            self._agents.start(call_id, self._open_images(arguments), timeout)

    def count_model_calls(self, _: None, api_key: str, change: int) -> None:
        """Note that an agent's call of the model has begun (1) or been answered (-1)."""
        assert self._agents is not None, "no agent is loaded"
        self._agents.count_model_calls(api_key, change)

    def call_function(
        self,
        first_id: int,
        path: Path,
        name: str,
        calls: list[CallArguments],
        concurrency: int,
        rng_states: dict[str, Any],
    ) -> None:
        """Run a user's reward function once for each set of arguments in `calls`. Stop at the first failure.

        An async function runs up to `concurrency` calls at a time.
        """

        def run() -> None:
            self._libraries.update_rng_states(rng_states)
            function = getattr(self._modules[path], name)
            with suppress(FailureReported, Interrupted):
                if any(map(inspect.iscoroutinefunction, (function, type(function).__call__))):
                    with self._interruptible():
                        coroutine = self._call_async(function, first_id, calls, concurrency)
                        self._loop.run_until_complete(coroutine)
                else:
                    for call_id, call in enumerate(calls, first_id):
                        self._call_sync(function, call_id, call)

        self._main_executor.submit(run)

    def call_instance(
        self, call_id: int, handle: int, name: str, arguments: CallArguments, kind: CallKind
    ) -> None:
        """Start a method or tool of the environment object with the id `handle`."""
        with suppress(FailureReported), self._reporter.report_failure(call_id):
            self._instances.call(call_id, handle, name, self._open_images(arguments), kind)

    def receive_image(self, _: None, key: int, file: bytes | None) -> None:
        """Take the file of an image whose pixels user code is waiting for."""
        self._images.receive(key, file)

    def interrupt(self, _: None, call_id: int) -> None:
        """Interrupt an environment method or tool that has timed out."""
        if self._runner is not None:
            self._runner.interrupt(call_id)

    def abandon(self, _: None = None) -> None:
        """Interrupt the running reward function, agents and environment methods, and close environments."""
        self._reward_interrupter.interrupt()  # first, since it may occupy a thread that `close` needs
        if runner := self._runner or self._agents:
            runner.close_all()

    def wait_until_closed(self, call_id: int | None, seconds: float) -> None:
        """Answer the trainer once every environment's `close` method has finished, or after `seconds`."""
        if runner := self._runner or self._agents:
            runner.wait_until_closed(seconds)
        if call_id is not None:
            self._reporter.send("returned", call_id)

    def shutdown(self, _: None = None) -> None:
        """Close all environment objects, and let the process exit."""
        self.abandon()
        self.wait_until_closed(None, ORPHAN_SECONDS)
        self._main_executor.shutdown()

    def _read_requests(self) -> None:
        try:
            while True:
                call_id, method, *arguments = self._channel.recv()
                getattr(self, method)(call_id, *arguments)
        except (EOFError, OSError):
            # The trainer has died. Discard all output, or an environment's `close` that prints would hit a
            # broken pipe.
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            self.shutdown()
        except BaseException:  # without this thread, the trainer would wait for ever
            traceback.print_exc()
            os._exit(1)

    def _interruptible(self) -> AbstractContextManager[None]:
        """Return a context manager within which another thread can interrupt the running reward function."""
        self._reward_interrupter = CallInterrupter()
        return self._reward_interrupter.sync_scope()

    def _answer(self, call_id: int, work: Callable[[], Any]) -> None:
        """Run `work` on the main thread, and send its result or its exception to the trainer."""

        def run() -> None:
            self._reporter.send("started", call_id)
            with suppress(FailureReported), self._reporter.report_failure(call_id):
                self._reporter.send("returned", call_id, work())

        self._main_executor.submit(run)

    def _import(self, path: Path) -> Any:
        if path not in self._modules:
            self._reporter.user_files.append(str(path))
            self._modules[path] = import_file(path)
        return self._modules[path]

    def _call_sync(self, function: Callable[..., Any], call_id: int, call: CallArguments) -> None:
        with self._reward_call(call_id, call) as (call, output), self._interruptible():
            if call.instance_thread is None or self._instances.uses_main_thread:
                result = call.apply(function)
            else:
                submit = partial(self._instances.submit, self._instances[call.instance_thread])
                result = run_and_wait(partial(call.apply, function), submit)
            if inspect.isawaitable(result):  # an async function behind a synchronous decorator
                result = self._loop.run_until_complete(result)
            output["result"] = result

    async def _call_async(
        self, function: Callable[..., Any], first_id: int, calls: list[CallArguments], concurrency: int
    ) -> None:
        import asyncio

        queue = enumerate(calls, first_id)

        async def consume() -> None:
            for call_id, queued in queue:
                with self._reward_call(call_id, queued) as (call, output):
                    output["result"] = await call.apply(function)

        await asyncio.gather(*(consume() for _ in calls[:concurrency]))

    @contextmanager
    def _reward_call(
        self, call_id: int, call: CallArguments
    ) -> Iterator[tuple[CallArguments, dict[str, Any]]]:
        """Wrap one call of a reward function, and report its start and its result to the trainer.

        Yields (arguments, output). The arguments have TRL's `log_extra` and `log_metric` and the environment
        objects filled in. The `with` block stores the return value in `output["result"]`.
        """
        output: dict[str, Any] = {"log_extra": [], "log_metric": []}
        loggers = {
            "log_extra": lambda column, values: output["log_extra"].append((column, values)),
            "log_metric": lambda name, value: output["log_metric"].append((name, value)),
        }
        self._reporter.send("started", call_id)
        with self._reporter.report_failure(call_id):
            call = self._open_images(call)
            arguments = {name: loggers.get(name, value) for name, value in call.arguments.items()}
            for name in arguments.keys() & {"environment", "environments"}:
                arguments[name] = self._resolve_handles(arguments[name])
            for completion in call.arguments.get("completions", ()):
                if isinstance(completion, list):
                    _restore_tool_lists(completion)
            yield call._replace(arguments=arguments), output
            content = to_builtin(output)
        self._reporter.send("returned", call_id, content)

    def _open_images(self, call: CallArguments) -> CallArguments:
        return call._replace(arguments=self._images.open_all(call.arguments)) if call.has_images else call

    def _resolve_handles(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._resolve_handles(item) for item in value]
        return self._instances[value.handle].env if isinstance(value, InstanceHandle) else value


def _restore_tool_lists(messages: list[dict[str, Any]]) -> None:
    """Where a tool returned a list, put that list back as its message's content, as TRL does."""
    for message in messages:
        if isinstance(message.get("content"), ListText):
            message["content"] = pickle.loads(message["content"].pickled)
