"""Tools that raise: showing their errors, and stopping a run whose tools are broken."""

import re
import threading
from collections import defaultdict
from dataclasses import dataclass

from padless.terminal import console

MIN_CALLS = 10  # that have all failed, before that is blamed on the tools and not on the model's arguments
# Types of error with which no tool refuses an argument.
_FAULT_OF_THE_TOOL = re.compile("Connect|NeedsMainThread")


@dataclass(frozen=True)
class Tally:
    """Of the calls that reached a tool. One that is malformed or names a wrong argument does not."""

    worked: int = 0
    failed: int = 0
    last_error: str = ""
    last_error_type: str = ""

    def __add__(self, later: "Tally") -> "Tally":
        last = later if later.failed else self
        return Tally(
            self.worked + later.worked, self.failed + later.failed, last.last_error, last.last_error_type
        )


class ToolErrors:
    """Counts one rank's calls, on any thread. Shows the first error of each tool and type."""

    def __init__(self) -> None:
        self._lock, self._tallies = threading.Lock(), defaultdict[str, Tally](Tally)
        self._shown: set[tuple[str, str]] = set()

    def worked(self, tool: str) -> None:
        with self._lock:
            self._tallies[tool] += Tally(worked=1)

    def failed(self, tool: str, error_type: str, error: str) -> None:
        with self._lock:
            self._tallies[tool] += Tally(0, 1, error, error_type)
            is_new = (tool, error_type) not in self._shown
            self._shown.add((tool, error_type))
        if is_new:
            console(stderr=True).print(
                f"The model got this error as a tool's result: {error}", soft_wrap=True
            )

    def take_tallies(self) -> dict[str, Tally]:
        """By tool, of the calls since this was last called."""
        with self._lock:
            tallies, self._tallies = self._tallies, defaultdict(Tally)
        return tallies


@dataclass
class _FailingSteps:
    """The latest steps in a row in which every call failed. A step without calls is not counted."""

    steps: int = 0
    calls: Tally = Tally()  # of those steps
    earlier: Tally = Tally()

    def count(self, step: Tally) -> None:
        if step.worked:
            self.steps, self.calls, self.earlier = 0, Tally(), self.earlier + self.calls + step
        elif step.failed:
            self.steps, self.calls = self.steps + 1, self.calls + step

    @property
    def points_to_a_fault(self) -> bool:
        """A tool may raise by design, until the model has learnt to use it or to leave it alone."""
        used_to_work = self.earlier.worked >= max(MIN_CALLS, self.earlier.failed)
        return used_to_work or bool(_FAULT_OF_THE_TOOL.search(self.calls.last_error_type))


class FailingTools:
    """Finds that all tools fail on every call, or that one is broken while others work."""

    def __init__(self) -> None:
        self._of_all, self._by_tool = _FailingSteps(), defaultdict[str, _FailingSteps](_FailingSteps)

    def problem(self, of_ranks: list[dict[str, Tally]], max_steps: int | None) -> str | None:
        """Counts a step, from each rank's tallies. Returns why the run must stop, if it must."""
        tools = sorted({tool for own in of_ranks for tool in own})
        step = {tool: sum((own[tool] for own in of_ranks if tool in own), Tally()) for tool in tools}
        self._of_all.count(sum(step.values(), Tally()))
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
