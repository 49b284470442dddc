"""Times processes that take turns, one step each, so that drift in the machine's speed affects all alike.

Each process is a "side" of the comparison. It calls `end_turn()` when it is ready for its first step, and
again after each step.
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
from harness import RunMetrics, build_command, read_metrics


@dataclass(frozen=True)
class Side:
    """One process of a comparison: a script that takes turns and writes `metrics.jsonl` into `folder`."""

    script: Path
    arguments: Sequence[str]
    folder: Path
    environment: Mapping[str, str]


@dataclass(frozen=True)
class Ratio:
    """The ratio of two sides' times for the same steps, with its median and quartiles over the steps."""

    median: float
    quartiles: tuple[float, float]
    each: list[float]  # the ratio of each step

    @classmethod
    def from_seconds(cls, numerators: Sequence[float], denominators: Sequence[float]) -> "Ratio":
        ratios = [first / second for first, second in zip(numerators, denominators, strict=True)]
        if len(ratios) > 1:
            low, _, high = quantiles(ratios, method="inclusive")
        else:
            low = high = ratios[0]
        return cls(median(ratios), (low, high), ratios)

    def __str__(self) -> str:
        return f"{self.median:.2f}x ({self.quartiles[0]:.2f} to {self.quartiles[1]:.2f})"


def end_turn() -> None:
    """Wait for the GPU, then suspend this process, with all its threads, until its next turn."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    signal.raise_signal(signal.SIGSTOP)


def alternate(sides: Mapping[str, Side], rounds: int) -> tuple[dict[str, list[float]], dict[str, RunMetrics]]:
    """Run the sides in turns for `rounds` steps. Return each side's seconds per step, and its metrics.

    The order of the sides is reversed after each round.
    """
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    with ExitStack() as stack:
        processes = {}
        for name, side in sides.items():  # one at a time, or their threads would compete for the cores
            processes[name] = _start(side, stack)
            _wait_for_end_of_turn(processes[name], side)
        order = list(sides)
        for _ in range(rounds):
            for name in order:
                started = time.perf_counter()
                processes[name].send_signal(signal.SIGCONT)
                _wait_for_end_of_turn(processes[name], sides[name])
                seconds[name].append(time.perf_counter() - started)
            order.reverse()
            print(
                *(f"{name} {times[-1]:.2f} s" for name, times in seconds.items()), sep=", ", file=sys.stderr
            )
        for name, process in processes.items():
            process.send_signal(signal.SIGCONT)
            if process.wait():
                raise _failure(sides[name])
    return seconds, {name: read_metrics(side.folder) for name, side in sides.items()}


def _start(side: Side, stack: ExitStack) -> subprocess.Popen[bytes]:
    command, environment = build_command(side.script, side.arguments, side.environment)
    log = stack.enter_context(_log_path(side).open("w"))
    process = stack.enter_context(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
    stack.callback(process.kill)  # after a failure, a stopped process would wait for ever
    return process


def _wait_for_end_of_turn(process: subprocess.Popen[bytes], side: Side) -> None:
    """Wait until the process ends its turn, and raise if it exits instead."""
    if not os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1]):
        raise _failure(side)


def _log_path(side: Side) -> Path:
    return side.folder.with_suffix(".log")


def _failure(side: Side) -> RuntimeError:
    return RuntimeError(
        f"{side.script.name} failed, or exited before its last step:\n{_log_path(side).read_text()[-4000:]}"
    )
