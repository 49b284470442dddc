"""Times processes that take turns, a step each, so that the machine's drift cancels in their ratios.

A side calls `end_turn()` once it is ready, and after each step. That stops all its threads.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median, quantiles

import torch
from harness import Run, command_and_environment, read_run


@dataclass(frozen=True)
class Side:
    """A script that writes `metrics.jsonl` into `folder`."""

    script: Path
    arguments: Sequence[str]
    folder: Path
    environment: Mapping[str, str]


@dataclass(frozen=True)
class Ratio:
    """One side's seconds over another's, step by step."""

    median: float
    quartiles: tuple[float, float]
    each: list[float]

    @classmethod
    def of(cls, slow: Sequence[float], fast: Sequence[float]) -> "Ratio":
        each = [first / second for first, second in zip(slow, fast, strict=True)]
        low, _, high = quantiles(each, method="inclusive") if len(each) > 1 else each * 3
        return cls(median(each), (low, high), each)

    def __str__(self) -> str:
        return f"{self.median:.2f}x ({self.quartiles[0]:.2f} to {self.quartiles[1]:.2f})"


def end_turn() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    signal.raise_signal(signal.SIGSTOP)


def alternate(sides: Mapping[str, Side], rounds: int) -> tuple[dict[str, list[float]], dict[str, Run]]:
    """Each side's seconds for each of its `rounds` steps, and its metrics."""
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    with ExitStack() as stack:
        processes = {}
        for name, side in sides.items():  # one at a time: threads that spin slow each other down
            processes[name] = _start(side, stack)
            _await_turn(processes[name], side)
        order = list(sides)
        for _ in range(rounds):
            for name in order:
                started = time.perf_counter()
                processes[name].send_signal(signal.SIGCONT)
                _await_turn(processes[name], sides[name])
                seconds[name].append(time.perf_counter() - started)
            order.reverse()
            print(*(f"{name} {each[-1]:.2f} s" for name, each in seconds.items()), sep=", ", file=sys.stderr)
        for name, process in processes.items():
            process.send_signal(signal.SIGCONT)
            if process.wait():
                raise _failure(sides[name])
    return seconds, {name: read_run(side.folder) for name, side in sides.items()}


def _start(side: Side, stack: ExitStack) -> subprocess.Popen[bytes]:
    command, environment = command_and_environment(side.script, side.arguments, side.environment)
    log = stack.enter_context(_log(side).open("w"))
    process = stack.enter_context(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
    stack.callback(process.kill)  # after a failure, a stopped process would wait for ever
    return process


def _await_turn(process: subprocess.Popen[bytes], side: Side) -> None:
    if not os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1]):
        raise _failure(side)


def _log(side: Side) -> Path:
    return side.folder.with_suffix(".log")


def _failure(side: Side) -> RuntimeError:
    return RuntimeError(f"{side.script.name} ended too soon, or failed:\n{_log(side).read_text()[-4000:]}")
