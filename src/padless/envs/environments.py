"""The trainer's interface to a user's RL environment, whose code runs in a subprocess during generation."""

import copy
import itertools
import json
import math
import re
import weakref
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from inspect import Parameter
from pathlib import Path
from typing import Any

from padless.batch import Example, Messages, Reply, ToolCall
from padless.chat.fields import is_null
from padless.chat.held_images import CannotSeeImages, HeldImages, mark_and_hold
from padless.chat.images import has_marker, to_parts
from padless.chat.transcript import restore_dialogue
from padless.config import EnvConfig, validate
from padless.data.tokenise import REWARD_ARGUMENTS
from padless.envs.run_context import RunContext, excerpt
from padless.envs.semaphore import FutureSemaphore, Permit
from padless.envs.tools import ToolCallCounter, accepts_arguments, build_tool_schema
from padless.errors import UserError
from padless.images.identity import MARKER_START, without_markers
from padless.worker.client import CallFailed, CallTimedOut, Worker, WorkerEnded
from padless.worker.images import MediaPart
from padless.worker.protocol import (
    NO_ARGUMENTS,
    NO_URL,
    CallArguments,
    CallKind,
    EnvInterface,
    InstanceSettings,
    OverlongText,
    is_text_block,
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
OBSERVATION_ROLES = ("user", "tool", "system")
FLOAT32_LIMIT = math.ldexp(1, 128)
# Hints for a `step` that returns gym's 4-tuple or 5-tuple, keyed by the tuple's length.
_GYM_HINTS = {
    4: " Leave out gym's info.",
    5: " Leave out gym's info, and return `terminated or truncated` as done.",
}

# A generator that yields each future that it must wait for. `_drive` runs it.
Coroutine = Generator[Future[Any], None, Any]
MarkImage = Callable[[MediaPart], str]  # stores an image, and returns its marker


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
        images, mark = self._collect_images()
        parse = partial(_parse_reset_result, mark)
        opening, seconds = yield from self._call(handle, "reset", arguments, parse)
        return EnvResult(opening, seconds=seconds, images=images)

    def _run_agent(self, example: Example, seed: int, endpoint: dict[str, str]) -> Coroutine:
        request = ("run_agent", self._start_arguments(example, seed, endpoint), self.cfg.timeout)
        [future] = self.worker.submit(request, "run", self.cfg.timeout)
        try:
            (reward, extra), seconds = yield from self._wait(future, "run", _parse_agent_result)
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
        prompt_names = row.keys() & {"prompt", *context.prompt_columns}
        # An agent that names the column with the images puts them into its messages itself.
        names_images = any(
            MARKER_START in str(row.get(name)) for name, *_ in named if name not in prompt_names
        )
        if self.is_agent and prompt_names:
            row |= dict.fromkeys(prompt_names, self._openai_prompt(example, with_columns=not names_images))
        return CallArguments(context.with_image_handles(row), positional, has_images=True)

    def _openai_prompt(self, example: Example, with_columns: bool) -> str | list[dict[str, Any]]:
        """Return an agent's prompt, as messages or one message's content, with images as `image_url` parts.

        `with_columns` adds the images of the row's image columns, where the model would be shown them.
        """
        prompt, store = example.prompt, self._context.images.store
        if with_columns and has_marker(messages := restore_dialogue(example).prompt):
            prompt = messages[-1]["content"] if isinstance(prompt, str) else messages

        def convert(content: str) -> Any:
            if MARKER_START not in content:
                return content
            return to_parts(
                content, lambda key: {"type": "image_url", "image_url": {"url": store.data_url(key)}}
            )

        if isinstance(prompt, str):
            return convert(prompt)
        return [message | {"content": convert(message["content"])} for message in prompt]

    def _collect_images(self) -> tuple[HeldImages, MarkImage]:
        """Return an empty collection, and a function that adds an image of user code's result to it."""
        held: HeldImages = {}

        def mark(part: MediaPart) -> str:
            if "image" not in part.kind:
                noun = "audio" if "audio" in part.kind else "a video"
                raise _InvalidResult(f"returned {noun}, but padless shows a model only text and images.")
            # An MCP result may come from another machine, so only transformers' form may name a local file.
            folder = Path() if "image" in part.fields else None
            try:
                return mark_and_hold(self._context.images, held, part.fields, folder)
            except CannotSeeImages as error:
                raise _InvalidResult(f"returned an image. {error}") from None
            except UserError as error:
                raise _UnusableImage(f"returned an unusable image: {error}") from None

        return held, mark

    def _step(self, handle: int, reply: Reply) -> Coroutine:
        arguments = CallArguments({"reply": reply.text}, ["reply"])
        images, mark = self._collect_images()
        result, seconds = yield from self._call(handle, "step", arguments, partial(_parse_step_result, mark))
        messages, reward, done = result
        return EnvResult(messages=messages, reward=reward, done=done, seconds=seconds, images=images)

    def _finish(self, handle: int) -> Coroutine:
        if not self.has_get_reward:
            return EnvResult(done=True)
        reward, seconds = yield from self._call(handle, "get_reward", NO_ARGUMENTS, _parse_optional_reward)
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
        images, mark = self._collect_images()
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
            arguments, parse = CallArguments(call.arguments, []), partial(_parse_tool_result, mark)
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
        except _InvalidResult as error:
            failure = EpisodeFailed if isinstance(error, _UnusableImage) else EnvironmentFailed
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


class _InvalidResult(Exception):
    """An environment's method returned an invalid value.

    The message has no subject, as in "must return ...". The code that catches this error puts one in front,
    such as "step() in env.py".
    """


class _UnusableImage(_InvalidResult):
    """An image is broken or too large, which may be so in a single episode."""


def _parse_reset_result(mark: MarkImage, result: Any) -> str | None:
    """Return the text and images that `reset` adds to the prompt, if any."""
    text = _read_content(result, mark)
    if result is not None and text is None:
        problem = f"must return text, images or None, not {excerpt(result)}."
        if isinstance(result, list) and len(result) == 2:
            problem += " If that is gym's (observation, info), return only the observation."
        raise _InvalidResult(problem)
    return text


def _parse_step_result(mark: MarkImage, result: Any) -> tuple[Messages, float, bool]:
    """Return the observation as messages, the reward, and whether the episode is done."""
    length = len(result) if isinstance(result, list) else 0  # the worker sends a tuple as a list
    if length != 3:
        shown = excerpt(tuple(result) if length else result)
        raise _InvalidResult(
            f"must return (observation, reward, done), not {shown}.{_GYM_HINTS.get(length, '')}"
        )
    observation, reward, done = result
    if done not in (True, False):
        raise _InvalidResult(f"must return True or False as done, not {excerpt(done)}.")
    return _parse_observation(observation, bool(done), mark), _parse_reward(reward), bool(done)


def _parse_reward(reward: Any) -> float:
    if not (isinstance(reward, int | float) and abs(reward) < FLOAT32_LIMIT):
        raise _InvalidResult(f"must return a finite number as the reward, not {excerpt(reward)}.")
    return float(reward)


def _parse_optional_reward(reward: Any) -> float | None:
    return None if reward is None else _parse_reward(reward)


def _parse_agent_result(result: Any) -> tuple[float | None, dict[str, Any]]:
    """Return an agent's reward, and the other values that it wants logged."""
    extra = dict(result) if isinstance(result, dict) else {"score": result}
    try:
        return _parse_optional_reward(extra.pop("score", math.nan)), _to_json(extra)
    except _InvalidResult:
        raise _InvalidResult(
            f"must return a finite number, a dict with one under `score`, or None, not {excerpt(result)}."
        ) from None


def _to_json(value: Any) -> Any:
    """Return the value as a JSON log can hold it: objects become their `repr`, and NaN becomes None."""
    return json.loads(json.dumps(value, default=repr), parse_constant=lambda _: None)


def _parse_tool_result(mark: MarkImage, result: Any) -> str:
    text = _read_content(result, mark)
    assert text is not None, "the worker turns all but a tool's images into text"
    return text


def _parse_observation(observation: Any, done: bool, mark: MarkImage) -> Messages:
    if done and observation in (None, "", []):
        return []
    if isinstance(observation, str):
        return [{"role": "user", "content": _read_content(observation, mark)}]
    if not (isinstance(observation, list) and observation):
        raise _InvalidResult(
            f"must return text, images or a list of messages as the observation, not {excerpt(observation)}. "
            "The observation may be None only when the episode is done."
        )
    return [_parse_message(message, mark) for message in observation]


def _parse_message(message: Any, mark: MarkImage) -> dict[str, Any]:
    content = _read_content(message.get("content"), mark) if isinstance(message, dict) else None
    if content is None:
        raise _InvalidResult(
            f"must give each message a role and text or images as its content, not {excerpt(message)}."
        )
    if message.get("role") not in OBSERVATION_ROLES:
        raise _InvalidResult(
            f"returned a message with the role {excerpt(message.get('role'))}. Use one of "
            f"{', '.join(OBSERVATION_ROLES)}: only the model writes assistant turns."
        )
    return without_markers(_to_json(message | {"content": ""})) | {"content": content}


def _read_content(content: Any, mark: MarkImage) -> str | None:
    """Return a string, an image or a list of content parts as one string, and None for anything else."""
    if isinstance(content, str):
        text = without_markers(content)
        return OverlongText(text) if isinstance(content, OverlongText) else text
    parts = content if isinstance(content, list) else [content]
    has_images = any(isinstance(part, MediaPart) for part in parts)
    texts = []
    for part in parts:
        if isinstance(part, MediaPart):
            texts.append(mark(part))
        elif isinstance(content, list) and is_text_block(part):
            texts.append(without_markers(part["text"]))
        elif has_images and isinstance(part, str):
            texts.append(without_markers(part))
        else:
            return None
    return "".join(texts)
