"""The trainer's side of an environment's tools: JSON schemas, error counts and broken-tool detection."""

import pickle
import re
import threading
from collections import defaultdict
from dataclasses import dataclass, replace
from inspect import Parameter, Signature
from typing import Any

from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from padless.errors import UserError, first_line
from padless.terminal import console, printable
from padless.worker.protocol import ToolSpec

MIN_FAILED_CALLS = 10  # fewer consecutive failures than this may just be the model's bad arguments
_INFRASTRUCTURE_ERROR = re.compile("Connect|NeedsMainThread")  # exception types that no bad argument causes


def build_tool_schema(tool: ToolSpec, path: str) -> dict[str, Any]:
    """Return the JSON schema that transformers derives from the tool's type hints and docstring."""
    hints = pickle.loads(tool.hints)
    # The real tool exists only in the subprocess, so transformers gets a stub with the same signature.
    stub: Any = lambda: None  # noqa: E731
    stub.__name__, stub.__doc__, stub.__annotations__ = tool.name, tool.doc, hints
    stub.__signature__ = _build_signature(tool, hints)
    try:
        return get_json_schema(stub)
    except (DocstringParsingException, TypeHintParsingException, ValueError) as error:
        raise UserError(
            f"{tool.name}() in {path} cannot be a tool. {printable(first_line(error))}\n"
            "A tool needs type hints, and a docstring that lists its arguments under `Args:`. Every public "
            "method except reset, get_reward and close is a tool: start a helper's name with an underscore."
        ) from error


def accepts_arguments(tool: ToolSpec, arguments: dict[str, Any]) -> bool:
    """Return whether the keyword arguments match the tool's parameters. Their types are not checked."""
    try:
        _build_signature(tool, {}).bind(**arguments)
    except TypeError:
        return False
    return True


def _build_signature(tool: ToolSpec, hints: dict[str, Any]) -> Signature:
    parameters = []
    for name, kind, required in tool.parameters:
        parameter = Parameter(name, kind, annotation=hints.get(name, Parameter.empty))
        parameters.append(parameter if required else parameter.replace(default=None))
    return Signature(parameters)


@dataclass(frozen=True)
class ToolCallCounts:
    """How many calls of a tool succeeded and failed.

    A malformed call, or one with a wrong argument name, never reaches the tool and is not counted.
    """

    succeeded: int = 0
    failed: int = 0
    last_error: str = ""
    last_error_type: str = ""

    def __add__(self, later: "ToolCallCounts") -> "ToolCallCounts":
        last = later if later.failed else self
        return replace(last, succeeded=self.succeeded + later.succeeded, failed=self.failed + later.failed)


class ToolCallCounter:
    """Counts one rank's tool calls, and prints each tool's first error of each type. It is thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: defaultdict[str, ToolCallCounts] = defaultdict(ToolCallCounts)
        self._printed: set[tuple[str, str]] = set()

    def record_success(self, tool: str) -> None:
        with self._lock:
            self._counts[tool] += ToolCallCounts(succeeded=1)

    def record_failure(self, tool: str, error_type: str, error: str) -> None:
        with self._lock:
            self._counts[tool] += ToolCallCounts(failed=1, last_error=error, last_error_type=error_type)
            is_new = (tool, error_type) not in self._printed
            self._printed.add((tool, error_type))
        if is_new:
            message = f"The model got this error as a tool's result: {error}"
            console(stderr=True).print(message, soft_wrap=True)

    def pop_counts(self) -> dict[str, ToolCallCounts]:
        """Return the counts by tool name, and start again from zero."""
        with self._lock:
            counts, self._counts = self._counts, defaultdict(ToolCallCounts)
        return counts


@dataclass
class _FailureStreak:
    """The current run of training steps in which every tool call failed, ignoring steps with no calls."""

    steps: int = 0
    calls: ToolCallCounts = ToolCallCounts()  # during the streak
    earlier: ToolCallCounts = ToolCallCounts()  # before the streak

    def record(self, step: ToolCallCounts) -> None:
        if step.succeeded:
            self.earlier += self.calls + step
            self.steps, self.calls = 0, ToolCallCounts()
        elif step.failed:
            self.steps += 1
            self.calls += step

    @property
    def suggests_broken_tool(self) -> bool:
        """Whether the tool used to work, or fails with an error that no argument could cause.

        If neither holds, the failures may be intended: a tool may keep rejecting bad arguments until the
        model learns to call it correctly.
        """
        used_to_work = self.earlier.succeeded >= max(MIN_FAILED_CALLS, self.earlier.failed)
        return used_to_work or bool(_INFRASTRUCTURE_ERROR.search(self.calls.last_error_type))


class BrokenToolDetector:
    """Detects that every tool call fails step after step, or that one tool is broken while others work."""

    def __init__(self, limit_key: str = "env.max_failing_steps") -> None:
        self._limit_key = limit_key  # for the error message
        self._all_tools = _FailureStreak()
        self._by_tool: defaultdict[str, _FailureStreak] = defaultdict(_FailureStreak)

    def record_step(
        self, counts_by_rank: list[dict[str, ToolCallCounts]], max_steps: int | None
    ) -> str | None:
        """Record one step's calls. Return an error message if calls have failed for `max_steps` steps."""
        step: defaultdict[str, ToolCallCounts] = defaultdict(ToolCallCounts)
        for rank_counts in counts_by_rank:
            for tool, counts in rank_counts.items():
                step[tool] += counts
        tools = sorted(step)

        self._all_tools.record(sum((step[tool] for tool in tools), ToolCallCounts()))
        suspects = {"tool calls": self._all_tools}
        for tool in tools:
            streak = self._by_tool[tool]
            streak.record(step[tool])
            if streak.suggests_broken_tool:
                suspects[f"{tool}() calls"] = streak

        for subject, streak in suspects.items():
            if max_steps and streak.steps >= max_steps and streak.calls.failed >= MIN_FAILED_CALLS:
                when = f" of the last {streak.steps} steps" if streak.steps > 1 else ""
                return (
                    f"All {streak.calls.failed:,} {subject}{when} failed. "
                    f"The last error: {streak.calls.last_error}\n"
                    "Fix the tool, or the service that it connects to. If the model's arguments are the "
                    f"cause, set {self._limit_key}=null to keep training."
                )
        return None
