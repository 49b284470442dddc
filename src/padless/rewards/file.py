"""A reward that the user wrote: one completion or a batch a call, plain or async."""

import asyncio
import copy
import importlib.util
import inspect
import math
import sys
import traceback
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from padless.batch import Completion, Example
from padless.config import RewardConfig
from padless.errors import UserError
from padless.rewards.base import Stop, describe, excerpt, missing_column
from padless.rewards.time_limit import Overdue, time_limit
from padless.terminal import printable

GENERATED = ("completion_ids", "truncated")


class FileReward:
    def __init__(self, config: RewardConfig) -> None:
        self.config = config
        self.path = Path(str(config.path)).expanduser().resolve()
        module = _import(self.path)
        defined = [name for name in ("reward", "reward_batch") if callable(getattr(module, name, None))]
        if not defined:
            raise UserError(
                f"{config.path} must define reward(prompt, completion, **row) "
                "or reward_batch(prompts, completions, **columns)."
            )
        self.function = getattr(module, defined[-1])
        self.batched = defined[-1] == "reward_batch"
        self.name = f"{defined[-1]}() in {config.path}"

        signature = inspect.signature(self.function)
        try:
            self.taken = set(signature.bind_partial("prompt", "completion").arguments)
        except TypeError:
            raise UserError(f"{self.name} must take the prompt and the completion first.") from None
        parameters = signature.parameters.values()
        self.takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self.named = {
            each.name: each
            for each in parameters
            if each.name not in self.taken and each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        }
        if inspect.iscoroutinefunction(self.function):
            # One loop for the whole run: clients and locks stay bound to the loop that first used them.
            self.loop = asyncio.new_event_loop()
            weakref.finalize(self, self.loop.close)

    def check(self, example: Example) -> None:
        for name, parameter in self.named.items():
            if parameter.default is parameter.empty and name not in (*example.row, *GENERATED):
                raise missing_column(self.name, name, example)

    def __call__(self, completions: list[Completion], stop: Stop) -> list[float | None]:
        calls = [completions] if self.batched else [[completion] for completion in completions]
        if inspect.iscoroutinefunction(self.function):
            results = self._await_all(calls, stop)
        else:
            results = [self._call(call, stop) for call in calls]
        return [score for scores in results for score in scores]

    def _call(self, call: list[Completion], stop: Stop) -> list[float | None]:
        with self._blaming(call), time_limit(self.config.timeout, stop):
            result = self._start(call)
        return self._scores(result, call)

    def _await_all(self, calls: list[list[Completion]], stop: Stop) -> list[list[float | None]]:
        timeout, slots = self.config.timeout, asyncio.Semaphore(self.config.concurrency)

        async def await_one(call: list[Completion]) -> list[float | None]:
            async with slots:
                with self._blaming(call):
                    try:
                        async with asyncio.timeout(timeout) as limit:
                            result = await self._start(call)
                    finally:
                        if limit.expired():
                            raise Overdue
            return self._scores(result, call)

        tasks = [self.loop.create_task(await_one(call)) for call in calls]
        # A coroutine that blocks is out of asyncio's reach, so all of them together have a limit too.
        overall = timeout and timeout * (len(calls) + 1)
        try:
            with time_limit(overall, stop):
                return self.loop.run_until_complete(asyncio.gather(*tasks))
        except Overdue:
            raise self._overdue([completion for call in calls for completion in call]) from None
        finally:
            for task in tasks:
                task.cancel()
            self.loop.run_until_complete(asyncio.wait(tasks, timeout=1))

    def _start(self, call: list[Completion]) -> Any:
        # Copies, so that a function that edits its arguments cannot edit the data.
        prompts = [copy.deepcopy(completion.example.prompt) for completion in call]
        rows = [copy.deepcopy(self._row(completion)) for completion in call]
        if not self.batched:
            return self.function(prompts[0], call[0].text, **rows[0])
        names = dict.fromkeys(name for row in rows for name in row)
        columns = {name: [row.get(name) for row in rows] for name in names}
        return self.function(prompts, [completion.text for completion in call], **columns)

    def _row(self, completion: Completion) -> dict[str, Any]:
        self.check(completion.example)
        row = completion.example.row | {"completion_ids": completion.ids, "truncated": completion.truncated}
        return {
            name: value
            for name, value in row.items()
            if name in self.named or (self.takes_all and name not in self.taken)
        }

    def _scores(self, result: Any, call: list[Completion]) -> list[float | None]:
        if not self.batched:
            return [self._score(result, call[0])]
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple) or len(values) != len(call):
            raise UserError(f"{self.name} must return a list of {len(call)} scores, not {excerpt(result)}.")
        return [self._score(value, completion) for value, completion in zip(values, call)]

    def _score(self, result: Any, completion: Completion) -> float | None:
        if result is None:
            return None
        value = result.tolist() if hasattr(result, "tolist") else result  # NumPy's and torch's scalars
        if not hasattr(value, "__float__") or not math.isfinite(value):
            raise UserError(
                f"{self.name} returned {excerpt(result)} on {describe(completion)}. "
                "Return a finite number, or None where the reward does not apply."
            )
        return float(value)

    @contextmanager
    def _blaming(self, call: list[Completion]) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Overdue:
            raise self._overdue(call) from None
        except (Exception, SystemExit) as error:
            raise UserError(
                f"{self.name} failed on {_subject(call)}: {_explain(error, self.path)}"
            ) from error

    def _overdue(self, call: list[Completion]) -> UserError:
        return UserError(
            f"{self.name} ran past reward.timeout={self.config.timeout:g} s on {_subject(call)}."
        )


def _subject(call: Iterable[Completion]) -> str:
    first, *others = call
    if not others:
        return describe(first)
    indices = sorted({completion.example.index for completion in call})
    return f"the batch of examples {excerpt(indices)}"


def _explain(error: BaseException, path: Path) -> str:
    lines = [
        frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
    ]
    return printable(f"{type(error).__name__}: {error}") + (f" (line {lines[-1]})" if lines else "")


def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("padless_reward_file", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(f"reward.path must be a Python file, and there is none at {path}.")
    # Dataclasses and pickle look a module up by its name.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import its neighbours
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise UserError(f"Cannot import {path}: {_explain(error, path)}") from error
    return module
