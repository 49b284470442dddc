"""The trainer's interface to a user's RL environment, whose code runs in a subprocess during generation."""

import copy
import itertools
import math
import re
import weakref
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from inspect import Parameter
from typing import Any

from padless.batch import Example, Messages, Reply, ToolCall
from padless.chat.fields import is_null
from padless.chat.held_images import HeldImages
from padless.config import EnvConfig, validate
from padless.data.tokenise import REWARD_ARGUMENTS
from padless.envs.images import UnusableImage, collect_images, to_openai_prompt
from padless.envs.results import (
    InvalidResult,
    MarkImage,
    parse_agent_result,
    parse_optional_reward,
    parse_reset_result,
    parse_step_result,
    parse_tool_result,
)
from padless.envs.run_context import RunContext
from padless.envs.semaphore import FutureSemaphore, Permit
from padless.envs.tools import ToolCallCounter, accepts_arguments, build_tool_schema
from padless.errors import UserError
from padless.images.identity import without_markers
from padless.worker.client import CallFailed, CallTimedOut, Worker, WorkerEnded
from padless.worker.protocol import (
    NO_ARGUMENTS,
    NO_URL,
    CallArguments,
    CallKind,
    EnvInterface,
    InstanceSettings,
    OverlongText,
    limit_length,
)

# Real text has about 4 characters per token. Text with over 16 * `data.max_length` characters is taken to be
# too long, and is cut off without being tokenised.
MAX_CHARACTERS_PER_TOKEN = 16

_RENAMED_COLUMNS = REWARD_ARGUMENTS - {"prompt"}  # stored as data_<name>, apart from the reward's arguments
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_NUMBER = re.compile(r"[+-]?\d+|(?P<float>[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan)", re.ASCII)
# How databases, Python and R write an empty cell. `data/tokenise.py` has a slightly different list. Merging
# the two would change the seeds that `reset` gets from some existing datasets.
_EMPTY_CELL_WORDS = ("null", "none", "na", "n/a", "\\n")
AGENT_ARGUMENTS = ("base_url", "api_key", "model")  # a column of such a name is passed as data_<name>
CLIENT_HINT = "Pass run()'s arguments to the client: OpenAI(base_url=base_url, api_key=api_key)."

# A generator that yields each future that it must wait for. `_drive` runs it.
Coroutine = Generator[Future[Any], None, Any]


@dataclass(frozen=True)
class EnvResult:
    """The result of one `reset`, `step`, `finish`, `release` or `run_agent`."""

    opening: str | None = None  # the text that `reset` returned, which is appended to the last user turn
    messages: Messages = field(default_factory=list)  # the observation, or the tools' results
    reward: float | None = None  # of this call alone
    done: bool = False
    tool_calls: int = 0
    tool_errors: int = 0
    seconds: float = 0.0  # spent in user code, without the time in the queue
    extra: dict[str, Any] = field(default_factory=dict)  # what an agent returned beside its `score`
    images: HeldImages = field(default_factory=dict)  # those in `opening` or `messages`

    @property
    def is_too_long(self) -> bool:
        """Whether the environment returned text over the length limit, of which only the start is kept."""
        texts = (self.opening, *(message["content"] for message in self.messages))
        return any(isinstance(text, OverlongText) for text in texts)


class EnvironmentFailed(UserError):
    """The environment's own code raised, timed out or returned something unusable."""


class EpisodeFailed(EnvironmentFailed):
    """An agent or environment raised or timed out in one episode, which `env.max_failed` may leave out."""

    messages: Messages | None = None  # the conversation so far, for the log
    images: HeldImages | None = None  # those in `messages`
    handle: int | None = None  # of the environment object, which is still to be closed


class Environments:
    """Manages one rank's objects of the user's environment class, one for each running episode.

    An episode calls `reserve`, `reset`, `step` for each reply, `finish` and `release`. Under `env=agent` it
    calls `reserve`, `run_agent` and `release`. None of these blocks: each returns a future.
    """

    def __init__(self, cfg: EnvConfig, gpu: int | None, context: RunContext) -> None:
        validate(cfg, "env.")
        path = cfg.file()
        self.cfg = cfg
        self.is_agent = cfg.name == "agent"
        self.tool_call_counter = ToolCallCounter()
        self._context = context
        self._handles = itertools.count()
        self._pending: set[Future[EnvResult]] = set()
        self._instance_slots = FutureSemaphore(cfg.concurrency)
        self._call_slots = FutureSemaphore(cfg.concurrency)
        self._max_characters = MAX_CHARACTERS_PER_TOKEN * (context.max_length or math.inf)

        settings = InstanceSettings(cfg.main_thread or cfg.concurrency == 1, self._max_characters)
        self.worker = Worker(gpu, context.images.store)
        weakref.finalize(self, self.worker.close)
        try:
            if self.is_agent:
                interface = self.worker.load("load_agent", path, settings)
            else:
                interface = self.worker.load("load_environment", path, cfg.name == "tools", settings)
            if isinstance(interface, str):
                raise UserError(f"{cfg.path} {interface}.")
            self._interface: EnvInterface = interface
            self.tools = [build_tool_schema(tool, str(cfg.path)) for tool in interface.tools] or None
        except BaseException:
            self.worker.close()
            raise
        self.has_get_reward = interface.has_get_reward
        self.gives_reward = cfg.name != "tools" or interface.has_get_reward
        self.has_instances = interface.class_name is not None  # false for an agent, or a bare list of tools

    def for_data(self, context: RunContext) -> "Environments":
        """Return a copy for another dataset, which shares this object's subprocess and concurrency limit.

        Keep the original alive: the subprocess is closed when the original is garbage collected.
        """
        view = copy.copy(self)
        view._context, view.tool_call_counter = context, ToolCallCounter()
        return view

    def check(self, example: Example) -> None:
        """Raise a `UserError` if `reset` or an agent's `run` needs a column that the example lacks."""
        self._start_arguments(example, 0, dict.fromkeys(AGENT_ARGUMENTS if self.is_agent else (), ""))

    def reserve(self, count: int) -> Permit:
        """Reserve `count` of the `env.concurrency` slots for live environment objects.

        The returned future is done once the slots are granted. Pass it to `release` to free them.
        """
        return self._instance_slots.acquire(count if self.has_instances or self.is_agent else 0)

    def reset(self, example: Example, seed: int) -> tuple[int, Future[EnvResult]]:
        """Construct an environment object and call its `reset`. Return (its id, the future result)."""
        handle = next(self._handles)
        return handle, self._start(self._reset(handle, example, seed))

    def run_agent(
        self, example: Example, seed: int, base_url: str, api_key: str, model: str
    ) -> Future[EnvResult]:
        """Call the agent's `run` for one episode. The future is done once its processes have ended too."""
        endpoint = dict(zip(AGENT_ARGUMENTS, (base_url, api_key, model)))
        return self._start(self._run_agent(example, seed, endpoint))

    def pause_clock(self, api_key: str, until: Future[Any]) -> None:
        """Keep the time `until` a reply of the model from counting towards the timeout of the key's agent."""
        self.worker.notify("count_model_calls", api_key, 1)
        until.add_done_callback(lambda _: self.worker.notify("count_model_calls", api_key, -1))

    def no_call_error(self) -> EpisodeFailed:
        """Return the error for an agent that returned without having called the model."""
        problem = "returned without calling the model, so there is nothing to train on"
        return EpisodeFailed(f"{self._label('run')} {problem}. {CLIENT_HINT}")

    def step(self, handle: int, reply: Reply) -> Future[EnvResult]:
        """Pass the reply to `step` under `env=text`, or run the reply's tool calls under `env=tools`."""
        if self.cfg.name == "text":
            return self._start(self._step(handle, reply))
        return self._start(self._run_tool_calls(handle, reply))

    def finish(self, handle: int) -> Future[EnvResult]:
        """Call the environment's `get_reward`, if it has one, however the episode ended.

        The environment object stays open, so that reward functions can still read it.
        """
        return self._start(self._finish(handle))

    def release(self, handles: Iterable[int], permit: Permit | None = None) -> Future[EnvResult]:
        """Close these environment objects, and then free the slots that `reserve` granted as `permit`."""
        return self._start(self._release(list(handles), permit))

    def abandon(self) -> None:
        """Cancel all pending futures, interrupt running calls, and start closing all environment objects."""
        for future in list(self._pending):
            future.cancel()
        self._instance_slots.clear()
        self._call_slots.clear()
        self.worker.abandon()

    def close(self) -> None:
        """Close all environment objects, waiting up to `env.timeout` for them, and end the subprocess."""
        self.abandon()
        self.worker.wait_until_closed(self.cfg.timeout)
        self.worker.close()

    def _start(self, coroutine: Coroutine) -> Future[EnvResult]:
        future: Future[EnvResult] = Future()
        self._pending.add(future)
        future.add_done_callback(self._forget)
        _drive(coroutine, future)
        return future

    def _forget(self, future: Future[EnvResult]) -> None:
        self._pending.discard(future)
        if future.cancelled():
            future.set_running_or_notify_cancel()  # without this, `concurrent.futures.wait` would hang

    def _reset(self, handle: int, example: Example, seed: int) -> Coroutine:
        arguments = self._start_arguments(example, seed, {})
        images, mark = collect_images(self._context.images)
        parse = partial(parse_reset_result, mark)
        opening, seconds = yield from self._call(handle, "reset", arguments, parse)
        return EnvResult(opening, seconds=seconds, images=images)

    def _run_agent(self, example: Example, seed: int, endpoint: dict[str, str]) -> Coroutine:
        request = ("run_agent", self._start_arguments(example, seed, endpoint), self.cfg.timeout)
        [future] = self.worker.submit(request, "run", self.cfg.timeout)
        try:
            (reward, extra), seconds = yield from self._wait(future, "run", parse_agent_result)
        except EpisodeFailed as error:
            if isinstance(error.__cause__, CallFailed) and NO_URL in error.__cause__.info.trace:
                error.args = (f"{error}\nA client had no base_url, so padless blocked it. {CLIENT_HINT}",)
            raise
        return EnvResult(reward=reward, done=True, seconds=seconds, extra=extra)

    def _start_arguments(self, example: Example, seed: int, endpoint: dict[str, str]) -> CallArguments:
        """Return those of the row's columns, `prompt`, `seed` and `endpoint` that `reset` or `run` takes."""
        context, parameters = self._context, self._interface.reset_parameters
        row = dict.fromkeys(context.columns) | dict.fromkeys(context.prompt_columns, example.prompt)
        row |= example.row | {"prompt": example.prompt}
        row |= {name: row[f"data_{name}"] for name in _RENAMED_COLUMNS if f"data_{name}" in row}
        row["seed"] = resolve_seed(row.get("seed"), seed, context.lists_are_text)
        row.pop("self", None)
        row |= {f"data_{name}": row[name] for name in endpoint if name in row} | endpoint

        named = [(name, kind, required) for name, kind, required in parameters if kind not in _VARIADIC]
        for name, _, required in named:
            if required and name not in row:
                label = self._label("run" if self.is_agent else "reset")
                error = context.missing_column_error(label, name, example, (*endpoint, "prompt", "seed"))
                raise EnvironmentFailed(str(error))
        if not any(kind == Parameter.VAR_KEYWORD for _, kind, _ in parameters):
            row = {name: row[name] for name, *_ in named if name in row}
        positional = [name for name, kind, _ in named if kind == Parameter.POSITIONAL_ONLY and name in row]
        if not context.images.store:
            return CallArguments(row, positional)
        arguments = context.with_image_handles(row)
        if self.is_agent and (prompt_names := row.keys() & {"prompt", *context.prompt_columns}):
            # An agent that names the column with the images puts them into its messages itself.
            columns = {name for name, *_ in named} - prompt_names
            with_columns = all(arguments.get(name) == row.get(name) for name in columns)
            arguments |= dict.fromkeys(
                prompt_names, to_openai_prompt(example, context.images.store, with_columns)
            )
        return CallArguments(arguments, positional, has_images=True)

    def _step(self, handle: int, reply: Reply) -> Coroutine:
        arguments = CallArguments({"reply": reply.text}, ["reply"])
        images, mark = collect_images(self._context.images)
        result, seconds = yield from self._call(handle, "step", arguments, partial(parse_step_result, mark))
        messages, reward, done = result
        return EnvResult(messages=messages, reward=reward, done=done, seconds=seconds, images=images)

    def _finish(self, handle: int) -> Coroutine:
        if not self.has_get_reward:
            return EnvResult(done=True)
        reward, seconds = yield from self._call(handle, "get_reward", NO_ARGUMENTS, parse_optional_reward)
        return EnvResult(reward=reward, done=True, seconds=seconds)

    def _release(self, handles: list[int], permit: Permit | None) -> Coroutine:
        closing = [self._start(self._close(handle)) for handle in handles]
        yield from closing
        if permit:
            self._instance_slots.release(permit)
        return EnvResult(done=True, seconds=sum(future.result().seconds for future in closing))

    def _close(self, handle: int) -> Coroutine:
        _, seconds = yield from self._call(handle, "close", NO_ARGUMENTS, lambda _: None)
        return EnvResult(seconds=seconds)

    def _run_tool_calls(self, handle: int, reply: Reply) -> Coroutine:
        """Run a reply's tool calls in order. A reply without any ends the episode."""
        messages, num_errors, total_seconds = [], 0, 0.0
        characters_left = self._max_characters  # the limit covers all of a reply's results together
        images, mark = collect_images(self._context.images)
        for call in reply.calls:
            text, error, seconds = yield from self._run_tool_call(handle, call, mark)
            if error is not None:
                num_errors += 1
                text = without_markers(str({"error": error}))
                if isinstance(error, OverlongText):
                    text = OverlongText(text)
            text = limit_length(text, characters_left)
            name = without_markers(call.name)
            messages.append({"role": "tool", "name": name, "tool_call_id": call.id, "content": text})
            characters_left -= len(text)
            total_seconds += seconds
        return EnvResult(
            messages=messages,
            done=not reply.calls,
            tool_calls=len(reply.calls),
            tool_errors=num_errors,
            seconds=total_seconds,
            images=images,
        )

    def _run_tool_call(self, handle: int, call: ToolCall, mark: MarkImage) -> Coroutine:
        """Run one tool call. Return (result text, None, seconds), or (None, error for the model, seconds)."""
        tool = next((tool for tool in self._interface.tools if tool.name == call.name), None)
        if call.error is not None or not tool:
            return None, call.error or f"Tool {call.name} not found.", 0.0
        try:
            arguments, parse = CallArguments(call.arguments, []), partial(parse_tool_result, mark)
            text, seconds = yield from self._call(handle, "tool", arguments, parse, call.name)
        except CallFailed as failure:
            if accepts_arguments(tool, call.arguments):  # otherwise the model is at fault, not the tool
                error_type, explanation = failure.reason.partition(":")[0], self._explain(call.name, failure)
                self.tool_call_counter.record_failure(call.name, error_type, explanation)
            error = failure.info.message
            if isinstance(failure, CallTimedOut):
                error = f"Tool {call.name} timed out after {self.cfg.timeout:g} seconds."
            return None, error, failure.info.seconds
        self.tool_call_counter.record_success(call.name)
        return text, None, seconds

    def _call(
        self,
        handle: int,
        kind: CallKind,
        arguments: CallArguments,
        parse: Callable[[Any], Any],
        tool: str = "",
    ) -> Coroutine:
        """Call an environment's method or tool in the subprocess, and return what `_wait` does."""
        name = tool or kind
        permit = self._call_slots.acquire()
        yield permit
        request = ("call_instance", handle, name, arguments, kind)
        goes_on = bool(
            tool or self.cfg.max_failed
        )  # after a timeout, the object must be free for a next call
        [future] = self.worker.submit(request, name, self.cfg.timeout, wait_for_interrupt=goes_on)
        future.add_done_callback(lambda _: self._call_slots.release(permit))
        try:
            return (yield from self._wait(future, name, parse, is_tool=bool(tool)))
        except EpisodeFailed as error:
            error.handle = handle
            raise

    def _wait(
        self, future: Future[Any], name: str, parse: Callable[[Any], Any], is_tool: bool = False
    ) -> Coroutine:
        """Wait for a call of the user's function `name`, and return `(parse(result), seconds)`.

        If it raises or times out, this raises `EpisodeFailed`, or `CallFailed` for a tool, since the episode
        can then go on. A broken image fails the episode too. Any other unusable result, or a dead subprocess,
        raises `EnvironmentFailed`.
        """
        yield future
        try:
            result, seconds = future.result()
            return parse(result), seconds
        except InvalidResult as error:
            failure = EpisodeFailed if isinstance(error, UnusableImage) else EnvironmentFailed
            raise failure(f"{self._label(name)} {error}") from None
        except WorkerEnded as error:
            raise EnvironmentFailed(self._explain(name, error)) from error
        except CallFailed as error:
            if is_tool:
                raise
            raise EpisodeFailed(self._explain(name, error)) from error

    def _explain(self, name: str, error: CallFailed) -> str:
        if isinstance(error, CallTimedOut):
            limit = f"{self._context.env.key('timeout')}={self.cfg.timeout:g}"
            return f"{self._label(name)} ran past {limit} s. Raise that limit, or set it to null."
        return f"{self._label(name)} failed: {error.reason}{self._context.thread_hint(error.reason)}"

    def _label(self, name: str) -> str:
        return f"{name}() in {self.cfg.path}"


def _drive(coroutine: Coroutine, future: Future[EnvResult]) -> None:
    """Run a coroutine and put its result in `future`, without blocking.

    When the coroutine yields a future that is not done, that future's callback resumes it.
    """
    with suppress(InvalidStateError):  # `future` was cancelled meanwhile
        while not future.cancelled():
            try:
                awaited = next(coroutine)
            except StopIteration as stop:
                future.set_result(stop.value)
                return
            except Exception as error:
                future.set_exception(error)
                return
            if not awaited.done():
                awaited.add_done_callback(lambda _: _drive(coroutine, future))
                return


def resolve_seed(value: Any, default: int, from_table: bool) -> Any:
    """Return the seed for `reset`: the value of the row's `seed` column, or `default` if that is empty.

    `from_table` means that the value is a cell of a CSV file, in which numbers arrive as text.
    """
    if isinstance(value, str):
        text = value.strip().lower()
        if not text or (from_table and text in _EMPTY_CELL_WORDS):
            return default
        if from_table and (number := _NUMBER.fullmatch(text)):
            value = float(text) if number["float"] else int(text)
    if is_null(value):
        return default
    # pandas writes 7 as 7.0 in a column that has an empty cell.
    return int(value) if isinstance(value, float) and value.is_integer() else value
