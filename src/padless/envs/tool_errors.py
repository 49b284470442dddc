"""Tools that raise: showing their errors, and stopping a run in which no call works."""

import threading
from dataclasses import dataclass
from typing import NamedTuple

from padless.terminal import console

MIN_CALLS = 10  # that have all failed, before that is blamed on the tools and not on the model's arguments


class Tally(NamedTuple):
    """Of the calls that reached a tool. One that is malformed or names a wrong argument does not."""

    worked: int = 0
    failed: int = 0
    last_error: str = ""


class ToolErrors:
    """Counts one rank's calls, on any thread. Shows the first error of each tool and kind."""

    def __init__(self) -> None:
        self._lock, self._tally = threading.Lock(), Tally()
        self._shown: set[tuple[str, str]] = set()

    def worked(self) -> None:
        with self._lock:
            self._tally = self._tally._replace(worked=self._tally.worked + 1)

    def failed(self, tool: str, kind: str, error: str) -> None:
        with self._lock:
            self._tally = Tally(self._tally.worked, self._tally.failed + 1, error)
            is_new = (tool, kind) not in self._shown
            self._shown.add((tool, kind))
        if is_new:
            console(stderr=True).print(
                f"The model got this error as a tool's result: {error}", soft_wrap=True
            )

    def take_tally(self) -> Tally:
        """Of the calls since the last one."""
        with self._lock:
            tally, self._tally = self._tally, Tally()
        return tally


@dataclass
class FailingSteps:
    """The latest steps in a row in which every call failed. A step without calls is not counted."""

    steps: int = 0
    calls: int = 0

    def problem(self, tallies: list[Tally], max_steps: int | None) -> str | None:
        """Counts a step, from each rank's tally. Returns why the run must stop, if it must."""
        if any(tally.worked for tally in tallies):
            self.steps = self.calls = 0
            return None
        if not (errors := [tally.last_error for tally in tallies if tally.failed]):
            return None
        self.steps, self.calls = self.steps + 1, self.calls + sum(tally.failed for tally in tallies)
        if max_steps is None or self.steps < max_steps or self.calls < MIN_CALLS:
            return None
        when = f" of the last {self.steps} steps" * (self.steps > 1)
        return (
            f"All {self.calls:,} tool calls{when} failed. The last error: {errors[0]}\n"
            "Mend the tool, or what it connects to. If the model's arguments are to blame, set "
            "env.max_failing_steps=null to go on."
        )
