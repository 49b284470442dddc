"""The script that runs a reward file, in a process that can be killed whatever the file is doing.

It starts with the standard library alone: the rest of padless would import torch, which takes seconds.
"""

import ctypes
import importlib.machinery
import importlib.util
import inspect
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

ALIAS = "padless_reward_file"  # for a file that cannot be imported by its own name, such as math.py
PR_SET_CHILD_SUBREAPER = 36


class AliasFinder:
    def find_spec(self, name: str, *_: Any) -> Any:
        return importlib.util.spec_from_file_location(name, sys.argv[1]) if name == ALIAS else None


class Libraries:
    """Gives random, NumPy and torch the trainer's random state, and torch its GPU, once they are imported."""

    def __init__(self, gpu: int | None) -> None:
        self.gpu = gpu
        self.states: dict[str, Any] = {}

    def follow(self, states: dict[str, Any]) -> None:
        # Until the trainer is seeded again, the draws here go on from where they are.
        changed = [name for name in states if states[name] != self.states.get(name)]
        self.states = states
        for name in changed:
            if name in sys.modules:
                self._restore(name)

    def find_spec(self, name: str, path: Any, *_: Any) -> Any:
        if name not in ("random", "numpy.random", "torch"):
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_restore(module: Any) -> None:
                execute(module)
                if name == "torch" and self.gpu and self.gpu < module.cuda.device_count():
                    module.cuda.set_device(self.gpu)
                if name in self.states:
                    self._restore(name)

            spec.loader.exec_module = execute_and_restore
        return spec

    def _restore(self, name: str) -> None:
        module, state = sys.modules[name], self.states[name]
        if name == "torch":
            module.manual_seed(state[0])  # for the GPUs' generators
            module.set_rng_state(module.frombuffer(bytearray(state[1]), dtype=module.uint8))
        else:
            (module.setstate if name == "random" else module.set_state)(state)


class Failed(Exception):
    """The trainer has been told why."""


class Server:
    """Tells the trainer `(event, call's number, content)` as each call starts, and returns or fails."""

    def __init__(self, path: Path, channel: Connection) -> None:
        self.path, self.channel, self.pid = path, channel, os.getpid()

    def serve(self) -> None:
        sys.path[:], gpu = self.channel.recv()
        libraries = Libraries(gpu)
        sys.meta_path.insert(0, libraries)
        with self._reporting(0):
            module = self._import()
        self.channel.send(("returned", 0, _signatures(module)))
        while True:
            name, calls, concurrency, states = self.channel.recv()
            libraries.follow(states)
            function = getattr(module, name)
            if any(map(inspect.iscoroutinefunction, (function, type(function).__call__))):
                self._loop.run_until_complete(self._await_all(function, calls, concurrency))
            else:
                for number, call in enumerate(calls):
                    with self._calling(number, function, *call) as outcome:
                        if inspect.isawaitable(outcome["result"]):  # async behind a plain decorator
                            outcome["result"] = self._loop.run_until_complete(outcome["result"])

    def _import(self) -> Any:
        sys.path.append(str(self.path.parent))  # so that it can import its neighbours
        stem = self.path.stem
        spec = stem.isidentifier() and importlib.util.find_spec(stem)
        return importlib.import_module(stem if spec and spec.origin == str(self.path) else ALIAS)

    @cached_property
    def _loop(self) -> Any:
        """One for the whole run: clients and locks stay bound to the loop that first used them."""
        import asyncio

        return asyncio.new_event_loop()

    async def _await_all(self, function: Callable[..., Any], calls: list[Any], concurrency: int) -> None:
        import asyncio

        waiting = enumerate(calls)

        async def take_calls() -> None:
            for number, call in waiting:
                with self._calling(number, function, *call) as outcome:
                    outcome["result"] = await outcome["result"]

        await asyncio.gather(*(take_calls() for _ in calls[:concurrency]))

    @contextmanager
    def _calling(
        self, number: int, function: Callable[..., Any], arguments: dict[str, Any], positional: list[str]
    ) -> Iterator[dict[str, Any]]:
        outcome: dict[str, Any] = {"log_extra": [], "log_metric": []}
        loggers = {
            "log_extra": lambda column, values: outcome["log_extra"].append((column, values)),
            "log_metric": lambda name, value: outcome["log_metric"].append((name, value)),
        }
        arguments = {name: loggers.get(name, value) for name, value in arguments.items()}
        self.channel.send(("started", number, None))
        with self._reporting(number):
            outcome["result"] = function(*[arguments.pop(name) for name in positional], **arguments)
            yield outcome
            content = _plain(outcome)
        self.channel.send(("returned", number, content))

    @contextmanager
    def _reporting(self, number: int) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            if os.getpid() != self.pid:
                raise  # a child that the reward forked is on its way out
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f" (line {frame.lineno})" for frame in frames if frame.filename == str(self.path)]
            reason = "".join([f"{type(error).__name__}: {error}", *lines[-1:]])
            self.channel.send(("failed", number, (reason, traceback.format_exc())))
            raise Failed from None


def _signatures(module: Any) -> dict[str, list[tuple[str, Any, bool]]]:
    """Of each callable: its parameters' names and kinds, and whether they are required."""
    signatures = {}
    for name, value in list(vars(module).items()):
        with suppress(Exception):  # most are not the reward, and a lazy proxy may raise anything
            parameters = inspect.signature(value).parameters.values()
            signatures[name] = [(each.name, each.kind, each.default is each.empty) for each in parameters]
    return signatures


def _plain(value: Any) -> Any:
    """In built-in types, so that the trainer needs none of the file's classes to read it."""
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's and torch's
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple | Iterator):
        return [_plain(each) for each in value]
    if hasattr(value, "__float__"):
        with suppress(TypeError):  # SymPy's symbols have the method too
            return float(value)
    return str(value)


def keep(server: int, lifeline: int) -> NoReturn:
    """End the server when the trainer lets go or dies, and then every process that the server left."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)

    def watch() -> None:
        os.read(lifeline, 1)
        with suppress(ProcessLookupError):
            os.kill(server, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
    while (ended := os.wait())[0] != server:
        pass
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(server, signal.SIGKILL)
    # On Linux, those that left the server's group have become this process's children.
    with suppress(OSError):
        while orphans := Path(f"/proc/self/task/{os.getpid()}/children").read_text().split():
            for orphan in map(int, orphans):
                os.kill(orphan, signal.SIGKILL)
                os.waitpid(orphan, 0)
    status = os.waitstatus_to_exitcode(ended[1])
    os._exit(status if status >= 0 else 128 - status)


def main(path: str, channel: int, lifeline: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if server := os.fork():
        os.close(channel)
        keep(server, lifeline)
    os.setsid()
    os.close(lifeline)
    os.set_inheritable(channel, False)
    with suppress(EOFError, ConnectionError, Failed):
        Server(Path(path), Connection(channel)).serve()


sys.meta_path.append(AliasFinder())  # outside `main`, since multiprocessing's spawned children need it too
if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
