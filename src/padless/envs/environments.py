"""A rank's episodes' environments, which run in the worker while the model decodes."""

import copy
import itertools
import math
import re
import weakref
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from inspect import Parameter
from typing import Any

from padless.batch import Example, Messages, Reply, ToolCall
from padless.chat.fields import is_null
from padless.config import EnvConfig, validate
from padless.data.tokenise import REWARD_ARGUMENTS
from padless.envs import results
from padless.envs.context import RunContext, missing_column_error, thread_hint
from padless.envs.semaphore import FutureSemaphore, Permit
from padless.envs.tools import ToolCallCounter, accepts_arguments, build_tool_schema
from padless.errors import UserError
from padless.worker.client import CallFailed, CallTimedOut, Worker, WorkerEnded
from padless.worker.protocol import CallArguments, CallKind, EnvInterface, InstanceSettings, OverlongText
from padless.worker.serialization import limit_length

# For each token of `data.max_length`. Real text has about 4, so a text over this limit cannot fit.
MAX_CHARACTERS_PER_TOKEN = 16


@dataclass(frozen=True)
class EnvResult:
    opening: str | None = None  # reset's text, which is added to the last user turn
    messages: Messages = field(default_factory=list)  # the observation
    reward: float | None = None  # of this call
    done: bool = False
    tool_calls: int = 0
    tool_errors: int = 0
    seconds: float = 0.0  # that the calls ran, without their wait to start

    @property
    def is_too_long(self) -> bool:
        """Whether its text was over the limit, so that only the start of it is here."""
        texts = (self.opening, *(message["content"] for message in self.messages))
        return any(isinstance(text, OverlongText) for text in texts)


class EnvironmentFailed(UserError):
    """A fault of the environment's, and not of the model's."""


Steps = Generator[Future[Any], None, Any]  # yields each call that it must wait for


class Environments:
    """An episode is `reserve`, `reset`, some `step`s, `finish` and `release`. Each returns a future."""

    def __init__(self, cfg: EnvConfig, gpu: int | None, context: RunContext) -> None:
        validate(cfg, "env.")
        self.cfg, self._context, path = cfg, context, cfg.file()
        self._handles = itertools.count()
        self._outcomes: set[Future[EnvResult]] = set()
        self._instance_slots, self._call_slots = (
            FutureSemaphore(cfg.concurrency),
            FutureSemaphore(cfg.concurrency),
        )
        self._max_characters = MAX_CHARACTERS_PER_TOKEN * (context.max_length or math.inf)
        self.tool_errors = ToolCallCounter()
        settings = InstanceSettings(cfg.main_thread or cfg.concurrency == 1, self._max_characters)
        self.worker = Worker(gpu)
        weakref.finalize(self, self.worker.close)
        try:
            contract = self.worker.load("load_environment", path, cfg.name == "tools", settings)
            if isinstance(contract, str):
                raise UserError(f"{cfg.path} {contract}.")
            self._contract: EnvInterface = contract
            self.tools = [build_tool_schema(tool, str(cfg.path)) for tool in contract.tools] or None
        except BaseException:
            self.worker.close()
            raise
        self.has_get_reward = contract.has_get_reward
        self.gives_reward = cfg.name == "text" or contract.has_get_reward
        self.has_instances = contract.class_name is not None  # a list of tools has none

    def for_data(self, context: RunContext) -> "Environments":
        """The same worker and instances, for rows with other columns. Keep the original alive."""
        other = copy.copy(self)
        other._context, other.tool_errors = context, ToolCallCounter()
        return other

    def check(self, example: Example) -> None:
        """Raise a `UserError` if `reset` needs a column that the row lacks."""
        self._reset_call(example, 0)

    def reserve(self, count: int) -> Permit:
        """Room for `count` instances, until `release` is given the ticket. A list of tools needs none."""
        return self._instance_slots.take(count if self.has_instances else 0)

    def reset(self, example: Example, seed: int) -> tuple[int, Future[EnvResult]]:
        """A handle on a new instance, and its opening."""
        handle = next(self._handles)
        return handle, self._start(self._reset(handle, example, seed))

    def step(self, handle: int, reply: Reply) -> Future[EnvResult]:
        return self._start((self._step if self.cfg.name == "text" else self._use_tools)(handle, reply))

    def finish(self, handle: int) -> Future[EnvResult]:
        """Once, however the episode ended. The instance lives on, for the rewards."""
        return self._start(self._finish(handle))

    def release(self, handles: Iterable[int], room: Permit | None = None) -> Future[EnvResult]:
        """Closes and frees the instances. Only then may others have their room."""
        return self._start(self._release(list(handles), room))

    def abandon(self) -> None:
        """Cancels the futures that are not done, interrupts their calls, and closes all instances."""
        for outcome in list(self._outcomes):
            outcome.cancel()
        self._instance_slots.clear()
        self._call_slots.clear()
        self.worker.abandon()

    def close(self) -> None:
        self.abandon()
        self.worker.wait_until_closed(self.cfg.timeout)
        self.worker.close()

    def _start(self, steps: Steps) -> Future[EnvResult]:
        outcome: Future[EnvResult] = Future()
        self._outcomes.add(outcome)
        outcome.add_done_callback(self._forget)
        _advance(steps, outcome)
        return outcome

    def _forget(self, outcome: Future[EnvResult]) -> None:
        self._outcomes.discard(outcome)
        if outcome.cancelled():
            outcome.set_running_or_notify_cancel()  # or `concurrent.futures.wait` would not see it

    def _reset(self, handle: int, example: Example, seed: int) -> Steps:
        try:
            call = self._reset_call(example, seed)
        except UserError as error:
            raise EnvironmentFailed(str(error)) from None
        opening, seconds = yield from self._call(handle, "reset", call, results.parse_reset_result)
        return EnvResult(opening, seconds=seconds)

    def _reset_call(self, example: Example, seed: int) -> CallArguments:
        row = dict.fromkeys(self._context.columns) | dict.fromkeys(
            self._context.prompt_columns, example.prompt
        )
        row |= example.row | {"prompt": example.prompt}
        row |= {name: row[f"data_{name}"] for name in _RENAMED if f"data_{name}" in row}
        row["seed"] = resolve_seed(row.get("seed"), seed, self._context.lists_are_text)
        row.pop("self", None)
        named = [each for each in self._contract.reset if each[1] not in _VARIADIC]
        for name, _, required in named:
            if required and name not in row:
                raise missing_column_error(self._label("reset"), name, example, own=("prompt", "seed"))
        if not any(kind == Parameter.VAR_KEYWORD for _, kind, _ in self._contract.reset):
            row = {name: row[name] for name, *_ in named if name in row}
        return CallArguments(
            row, [name for name, kind, _ in named if kind == Parameter.POSITIONAL_ONLY and name in row]
        )

    def _step(self, handle: int, reply: Reply) -> Steps:
        call = CallArguments({"reply": reply.text}, ["reply"])
        (messages, reward, done), seconds = yield from self._call(
            handle, "step", call, results.parse_step_result
        )
        return EnvResult(None, messages, reward, done, seconds=seconds)

    def _finish(self, handle: int) -> Steps:
        if not self._contract.has_get_reward:
            return EnvResult(done=True)
        reward, seconds = yield from self._call(
            handle,
            "get_reward",
            CallArguments({}, []),
            lambda value: None if value is None else results.parse_reward(value),
        )
        return EnvResult(reward=reward, done=True, seconds=seconds)

    def _release(self, handles: list[int], room: Permit | None) -> Steps:
        closing = [self._start(self._close(handle)) for handle in handles]
        yield from closing
        if room:
            self._instance_slots.give_back(room)
        return EnvResult(done=True, seconds=sum(each.result().seconds for each in closing))

    def _close(self, handle: int) -> Steps:
        _, seconds = yield from self._call(handle, "close", CallArguments({}, []), lambda _: None)
        return EnvResult(seconds=seconds)

    def _use_tools(self, handle: int, reply: Reply) -> Steps:
        messages, errors, total, room = [], 0, 0.0, self._max_characters
        for call in reply.calls:
            text, error, seconds = yield from self._use_tool(handle, call)
            if error is not None:
                text = str({"error": error})
                text, errors = OverlongText(text) if isinstance(error, OverlongText) else text, errors + 1
            text = limit_length(room, text)  # the limit is on all of a reply's results together
            messages.append({"role": "tool", "name": call.name, "tool_call_id": call.id, "content": text})
            total, room = total + seconds, room - len(text)
        return EnvResult(None, messages, None, not reply.calls, len(reply.calls), errors, total)

    def _use_tool(self, handle: int, call: ToolCall) -> Steps:
        """Its result or its error, and its seconds."""
        tool = next((tool for tool in self._contract.tools if tool.name == call.name), None)
        if call.error is not None or not tool:
            return None, call.error or f"Tool {call.name} not found.", 0.0
        try:
            request = CallArguments(call.arguments, [])
            text, seconds = yield from self._call(
                handle, "tool", request, results.parse_tool_result, call.name
            )
        except CallFailed as failed:
            if accepts_arguments(tool, call.arguments):  # or it is the model's mistake
                kind = failed.reason.partition(":")[0]
                self.tool_errors.failed(call.name, kind, self._problem(call.name, failed))
            error = failed.failure.message
            if isinstance(failed, CallTimedOut):
                error = f"Tool {call.name} timed out after {self.cfg.timeout:g} seconds."
            return None, error, failed.failure.seconds
        self.tool_errors.worked(call.name)
        return text, None, seconds

    def _call(
        self, handle: int, role: CallKind, call: CallArguments, read: Callable[[Any], Any], tool: str = ""
    ) -> Steps:
        """Its result as `read` has it, and its seconds. A tool's own failure is left to the caller."""
        name, slot = tool or role, self._call_slots.take()
        yield slot
        request = ("call_instance", handle, name, call, role)
        [future] = self.worker.submit(request, name, self.cfg.timeout, interrupt=bool(tool))
        future.add_done_callback(lambda _: self._call_slots.give_back(slot))
        yield future
        try:
            result, seconds = future.result()
            return read(result), seconds
        except results.InvalidResult as error:
            raise EnvironmentFailed(f"{self._label(name)} {error}") from None
        except CallFailed as error:
            if tool and not isinstance(error, WorkerEnded):
                raise
            raise EnvironmentFailed(self._problem(name, error)) from error

    def _problem(self, name: str, error: CallFailed) -> str:
        if isinstance(error, CallTimedOut):
            return f"{self._label(name)} ran past env.timeout={self.cfg.timeout:g} s."
        return f"{self._label(name)} failed: {error.reason}{thread_hint(error.reason)}"

    def _label(self, name: str) -> str:
        return f"{name}() in {self.cfg.path}"


_RENAMED = REWARD_ARGUMENTS - {"prompt"}  # columns that rows hold as data_<name>
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def _advance(steps: Steps, outcome: Future[EnvResult]) -> None:
    """Run to the next future that is not done, and go on from there when it is."""
    with suppress(InvalidStateError):  # cancelled meanwhile
        while not outcome.cancelled():
            try:
                awaited = next(steps)
            except StopIteration as stop:
                return outcome.set_result(stop.value)
            except Exception as error:
                return outcome.set_exception(error)
            if not awaited.done():
                return awaited.add_done_callback(lambda _: _advance(steps, outcome))
    return None


# MERGED: The seed that an environment's `reset` gets.

_NUMBER = re.compile(r"[+-]?\d+|(?P<float>[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan)", re.ASCII)
_EMPTY_CELL_WORDS = ("null", "none", "na", "n/a", "\\n")  # as databases, Python and R write an empty cell


def resolve_seed(value: Any, drawn: int, from_table: bool) -> Any:
    """The row's `seed` column, or `drawn` if that is empty. A CSV file's cells arrive as text."""
    if isinstance(value, str):
        text = value.strip().lower()
        if not text or (from_table and text in _EMPTY_CELL_WORDS):
            return drawn
        if from_table and (number := _NUMBER.fullmatch(text)):
            value = float(text) if number["float"] else int(text)
    if is_null(value):
        return drawn
    # pandas writes 7 as 7.0 in a column that has an empty cell.
    return int(value) if isinstance(value, float) and value.is_integer() else value
