"""A tool's JSON schema, as transformers makes it from its type hints and docstring."""

import pickle
import re
import threading
from collections import defaultdict
from dataclasses import dataclass
from inspect import Parameter, Signature
from typing import Any

from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from padless.errors import UserError, first_line
from padless.terminal import console, printable
from padless.worker.protocol import ToolSpec


def build_tool_schema(tool: ToolSpec, path: str) -> dict[str, Any]:
    hints = pickle.loads(tool.hints)
    double: Any = lambda: None  # noqa: E731
    double.__name__, double.__doc__, double.__annotations__ = tool.name, tool.doc, hints
    double.__signature__ = _signature(tool, hints)
    try:
        return get_json_schema(double)
    except (DocstringParsingException, TypeHintParsingException, ValueError) as error:
        raise UserError(
            f"{tool.name}() in {path} cannot be a tool. {printable(first_line(error))}\n"
            "A tool needs type hints, and a docstring that lists its arguments under `Args:`. Each public "
            "method but reset, get_reward and close is a tool: begin a helper's name with an underscore."
        ) from error


def accepts_arguments(tool: ToolSpec, arguments: dict[str, Any]) -> bool:
    try:
        _signature(tool, {}).bind(**arguments)
    except TypeError:
        return False
    return True


def _signature(tool: ToolSpec, hints: dict[str, Any]) -> Signature:
    return Signature(
        [
            Parameter(name, kind, annotation=hints.get(name, Parameter.empty)).replace(
                default=Parameter.empty if required else None
            )
            for name, kind, required in tool.parameters
        ]
    )


# MERGED: Tools that raise: showing their errors, and stopping a run whose tools are broken.

MIN_CALLS = 10  # that have all failed, before that is blamed on the tools and not on the model's arguments
# Types of error with which no tool refuses an argument.
_FAULT_OF_THE_TOOL = re.compile("Connect|NeedsMainThread")


@dataclass(frozen=True)
class ToolCallCounts:
    """Of the calls that reached a tool. One that is malformed or names a wrong argument does not."""

    worked: int = 0
    failed: int = 0
    last_error: str = ""
    last_error_type: str = ""

    def __add__(self, later: "ToolCallCounts") -> "ToolCallCounts":
        last = later if later.failed else self
        return ToolCallCounts(
            self.worked + later.worked, self.failed + later.failed, last.last_error, last.last_error_type
        )


class ToolCallCounter:
    """Counts one rank's calls, on any thread. Shows the first error of each tool and type."""

    def __init__(self) -> None:
        self._lock, self._tallies = threading.Lock(), defaultdict[str, ToolCallCounts](ToolCallCounts)
        self._shown: set[tuple[str, str]] = set()

    def worked(self, tool: str) -> None:
        with self._lock:
            self._tallies[tool] += ToolCallCounts(worked=1)

    def failed(self, tool: str, error_type: str, error: str) -> None:
        with self._lock:
            self._tallies[tool] += ToolCallCounts(0, 1, error, error_type)
            is_new = (tool, error_type) not in self._shown
            self._shown.add((tool, error_type))
        if is_new:
            console(stderr=True).print(
                f"The model got this error as a tool's result: {error}", soft_wrap=True
            )

    def take_tallies(self) -> dict[str, ToolCallCounts]:
        """By tool, of the calls since this was last called."""
        with self._lock:
            tallies, self._tallies = self._tallies, defaultdict(ToolCallCounts)
        return tallies


@dataclass
class _FailureStreak:
    """The latest steps in a row in which every call failed. A step without calls is not counted."""

    steps: int = 0
    calls: ToolCallCounts = ToolCallCounts()  # of those steps
    earlier: ToolCallCounts = ToolCallCounts()

    def count(self, step: ToolCallCounts) -> None:
        if step.worked:
            self.steps, self.calls, self.earlier = 0, ToolCallCounts(), self.earlier + self.calls + step
        elif step.failed:
            self.steps, self.calls = self.steps + 1, self.calls + step

    @property
    def points_to_a_fault(self) -> bool:
        """A tool may raise by design, until the model has learnt to use it or to leave it alone."""
        used_to_work = self.earlier.worked >= max(MIN_CALLS, self.earlier.failed)
        return used_to_work or bool(_FAULT_OF_THE_TOOL.search(self.calls.last_error_type))


class BrokenToolDetector:
    """Finds that all tools fail on every call, or that one is broken while others work."""

    def __init__(self) -> None:
        self._of_all, self._by_tool = _FailureStreak(), defaultdict[str, _FailureStreak](_FailureStreak)

    def problem(self, of_ranks: list[dict[str, ToolCallCounts]], max_steps: int | None) -> str | None:
        """Counts a step, from each rank's tallies. Returns why the run must stop, if it must."""
        tools = sorted({tool for own in of_ranks for tool in own})
        step = {tool: sum((own[tool] for own in of_ranks if tool in own), ToolCallCounts()) for tool in tools}
        self._of_all.count(sum(step.values(), ToolCallCounts()))
        suspects = {"tool calls": self._of_all}
        for tool, tally in step.items():
            (failing := self._by_tool[tool]).count(tally)
            if failing.points_to_a_fault:
                suspects[f"{tool}() calls"] = failing
        for subject, failing in suspects.items():
            if max_steps and failing.steps >= max_steps and failing.calls.failed >= MIN_CALLS:
                when = f" of the last {failing.steps} steps" * (failing.steps > 1)
                return (
                    f"All {failing.calls.failed:,} {subject}{when} failed. "
                    f"The last error: {failing.calls.last_error}\n"
                    "Mend the tool, or what it connects to. If the model's arguments are to blame, set "
                    "env.max_failing_steps=null to go on."
                )
        return None
