"""A rank's episodes' environments, which run in the worker while the model decodes."""

import copy
import itertools
import weakref
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from inspect import Parameter
from typing import Any

from padless.batch import Example, Messages, Reply, ToolCall
from padless.config import EnvConfig, validate
from padless.data.records import REWARD_ARGUMENTS
from padless.envs import results
from padless.envs.schemas import schema
from padless.errors import UserError
from padless.terminal import console
from padless.worker.client import CallFailed, Ended, Overdue, Worker
from padless.worker.context import Context, missing_column, thread_hint
from padless.worker.protocol import Call, Contract


@dataclass(frozen=True)
class Outcome:
    opening: str | None = None  # reset's text, which is added to the last user turn
    messages: Messages = field(default_factory=list)  # the observation
    reward: float | None = None  # of this call
    done: bool = False
    tool_calls: int = 0
    tool_errors: int = 0
    seconds: float = 0.0  # that the calls ran, without their wait to start


class EnvironmentFailed(UserError):
    """A fault of the environment's, and not of the model's."""


Steps = Generator[Future[Any], None, Any]  # yields each call that it must wait for


class Environments:
    """`reset`, `step` and `finish` return at once. An instance takes one of them at a time."""

    def __init__(self, cfg: EnvConfig, gpu: int | None, context: Context) -> None:
        validate(cfg, "env.")
        self.cfg, self._context, path = cfg, context, cfg.file()
        self._handles = itertools.count()
        self._outcomes: set[Future[Outcome]] = set()
        self._warned: set[str] = set()
        self.worker = Worker(gpu)
        weakref.finalize(self, self.worker.close)
        try:
            contract = self.worker.load("load_environment", path, cfg.name == "tools", cfg.concurrency)
            if isinstance(contract, str):
                raise UserError(f"{cfg.path} {contract}.")
            self._contract: Contract = contract
            self.tools = [schema(tool, str(cfg.path)) for tool in contract.tools] or None
        except BaseException:
            self.close()
            raise
        self.has_get_reward = contract.has_get_reward
        self.gives_reward = cfg.name == "text" or contract.has_get_reward
        self.has_instances = contract.class_name is not None  # a list of tools has none

    def for_data(self, context: Context) -> "Environments":
        """The same worker and instances, for rows with other columns. Keep the original alive."""
        other = copy.copy(self)
        other._context = context
        return other

    def check(self, example: Example) -> None:
        """Raise a `UserError` if `reset` needs a column that the row lacks."""
        self._reset_call(example, 0)

    def reset(self, example: Example, seed: int) -> tuple[int, Future[Outcome]]:
        """A handle on a new instance, and its opening."""
        handle = next(self._handles)
        return handle, self._start(self._reset(handle, example, seed))

    def step(self, handle: int, reply: Reply) -> Future[Outcome]:
        return self._start((self._step if self.cfg.name == "text" else self._use_tools)(handle, reply))

    def finish(self, handle: int) -> Future[Outcome]:
        """Once, however the episode ended. The instance lives on, for the rewards."""
        return self._start(self._finish(handle))

    def release(self, handles: Iterable[int]) -> None:
        """Safe on any thread at any moment, as from a finalizer."""
        self.worker.tell("release", list(handles))

    def abandon(self) -> None:
        """Cancel the futures that are not done, and interrupt their calls."""
        for outcome in list(self._outcomes):
            outcome.cancel()
        self.worker.abandon()

    def close(self) -> None:
        self.abandon()
        self.worker.close()

    def _start(self, steps: Steps) -> Future[Outcome]:
        outcome: Future[Outcome] = Future()
        self._outcomes.add(outcome)
        outcome.add_done_callback(self._forget)
        _advance(steps, outcome)
        return outcome

    def _forget(self, outcome: Future[Outcome]) -> None:
        self._outcomes.discard(outcome)
        if outcome.cancelled():
            outcome.set_running_or_notify_cancel()  # or `concurrent.futures.wait` would not see it

    def _reset(self, handle: int, example: Example, seed: int) -> Steps:
        try:
            call = self._reset_call(example, seed)
        except UserError as error:
            raise EnvironmentFailed(str(error)) from None
        opening, seconds = yield from self._call(handle, "reset", call, results.opening, "first")
        return Outcome(opening, seconds=seconds)

    def _reset_call(self, example: Example, seed: int) -> Call:
        row = dict.fromkeys(self._context.columns) | dict.fromkeys(
            self._context.prompt_columns, example.prompt
        )
        row |= example.row | {"prompt": example.prompt}
        row |= {name: row[f"data_{name}"] for name in _RENAMED if f"data_{name}" in row}
        if row.get("seed") is None:
            row["seed"] = seed
        row.pop("self", None)
        named = [each for each in self._contract.reset if each[1] not in _VARIADIC]
        for name, _, required in named:
            if required and name not in row:
                raise missing_column(self._label("reset"), name, example, own=("prompt", "seed"))
        if not any(kind == Parameter.VAR_KEYWORD for _, kind, _ in self._contract.reset):
            row = {name: row[name] for name, *_ in named if name in row}
        return Call(
            row, [name for name, kind, _ in named if kind == Parameter.POSITIONAL_ONLY and name in row]
        )

    def _step(self, handle: int, reply: Reply) -> Steps:
        call = Call({"reply": reply.text}, ["reply"])
        (messages, reward, done), seconds = yield from self._call(handle, "step", call, results.transition)
        return Outcome(None, messages, reward, done, seconds=seconds)

    def _finish(self, handle: int) -> Steps:
        if not self._contract.has_get_reward:
            return Outcome(done=True)
        reward, seconds = yield from self._call(
            handle, "get_reward", Call({}, []), lambda value: None if value is None else results.number(value)
        )
        return Outcome(reward=reward, done=True, seconds=seconds)

    def _use_tools(self, handle: int, reply: Reply) -> Steps:
        messages, errors, total = [], 0, 0.0
        for call in reply.calls:
            error, seconds = self._refusal(call), 0.0
            if error is None:
                try:
                    request = Call(call.arguments, [])
                    text, seconds = yield from self._call(
                        handle, call.name, request, results.tool_text, "tool"
                    )
                except CallFailed as failed:
                    error, seconds = failed.failure.message, failed.failure.seconds
                    if isinstance(failed, Overdue):
                        error = f"Tool {call.name} timed out after {self.cfg.timeout:g} seconds."
            if error is not None:
                text, errors = str({"error": error}), errors + 1
            messages.append({"role": "tool", "name": call.name, "tool_call_id": call.id, "content": text})
            total += seconds
        return Outcome(None, messages, None, not reply.calls, len(reply.calls), errors, total)

    def _refusal(self, call: ToolCall) -> str | None:
        if call.error is None and all(tool.name != call.name for tool in self._contract.tools):
            return f"Tool {call.name} not found."
        return call.error

    def _call(
        self, handle: int, name: str, call: Call, read: Callable[[Any], Any], role: str = "method"
    ) -> Steps:
        """Its result as `read` has it, and its seconds. A tool's own failure is left to the caller."""
        request, is_tool = ("call_instance", handle, name, call, role), role == "tool"
        [future] = self.worker.submit(request, name, self.cfg.timeout, interrupt=is_tool)
        yield future
        try:
            result, seconds = future.result()
            return read(result), seconds
        except results.BadResult as error:
            raise EnvironmentFailed(f"{self._label(name)} {error}") from None
        except CallFailed as error:
            if is_tool and not isinstance(error, Ended):
                # No reply can mend this one, and the user would see only a count of errors.
                if (hint := thread_hint(error.reason)) and name not in self._warned:
                    self._warned.add(name)
                    console(stderr=True).print(f"{self._label(name)} raised {error.reason}{hint}")
                raise
            problem = f"failed: {error.reason}{thread_hint(error.reason)}"
            if isinstance(error, Overdue):
                problem = f"ran past env.timeout={self.cfg.timeout:g} s."
            raise EnvironmentFailed(f"{self._label(name)} {problem}") from error

    def _label(self, name: str) -> str:
        return f"{name}() in {self.cfg.path}"


_RENAMED = REWARD_ARGUMENTS - {"prompt"}  # columns that rows hold as data_<name>
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def _advance(steps: Steps, outcome: Future[Outcome]) -> None:
    """Run to the next call, and go on from there when it is answered."""
    if outcome.cancelled():
        return
    with suppress(InvalidStateError):  # cancelled meanwhile
        try:
            call = next(steps)
        except StopIteration as stop:
            outcome.set_result(stop.value)
        except Exception as error:
            outcome.set_exception(error)
        else:
            call.add_done_callback(lambda _: _advance(steps, outcome))
