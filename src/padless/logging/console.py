"""What the user sees of a run."""

import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TextIO, cast

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from padless.terminal import GuardedStdout, console, printable

SECONDS_BETWEEN_LINES = 10  # where there is no terminal for a bar
SHARES = {"cut off": "rollout/truncated", "tied": "rollout/equal_groups"}
EPISODE_SHARES = {"unfinished": "rollout/truncated", "tied": "rollout/equal_groups"}
LEFT_OUT = {"unscored": "rollout/unscored", "dropped": "rollout/dropped"}  # shown unless they are 0
COUNTS = {"turns": "rollout/turns"}


class RunConsole:
    def __init__(self, shown: bool, on_closed: Callable[[], None]) -> None:
        self._console = console()
        output = sys.stdout if isinstance(sys.stdout, GuardedStdout) else GuardedStdout(sys.stdout)
        output.when_closed(on_closed)
        self._console.file = cast(TextIO, output)
        self._console.quiet = not shown
        columns = (
            BarColumn(20),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.description}", markup=False),
        )
        self._bar = Progress(
            *columns, console=self._console, disable=not self._console.is_terminal, refresh_per_second=1
        )
        self._steps, self._last_line = 0, -SECONDS_BETWEEN_LINES - 1.0

    def say(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True)

    def facts(self, facts: dict[str, str]) -> None:
        table = Table.grid(padding=(0, 2))
        table.add_column(style="bold")
        table.add_column(overflow="fold")
        for name, text in facts.items():
            table.add_row(name, printable(text))
        self._console.print(table)

    def start(self, done: int, steps: int) -> None:
        self._steps = steps
        if done < steps and not self._bar.task_ids:
            self._bar.add_task("", total=steps, completed=done)
            self._bar.start()

    def set_length(self, steps: int) -> None:
        self._steps = steps
        for task in self._bar.task_ids:
            self._bar.update(task, total=steps)

    def step(self, metrics: dict[str, float]) -> None:
        step = int(metrics["step"])
        if "time/step" in metrics:
            name, key = ("reward", "reward/mean") if "reward/mean" in metrics else ("loss", "train/loss")
            words = EPISODE_SHARES if "rollout/turns" in metrics else SHARES
            shares = [f"{word} {metrics[key]:.0%}" for word, key in words.items() if key in metrics]
            shares = [f"{word} {metrics[key]:.1f}" for word, key in COUNTS.items() if key in metrics] + shares
            if errors := metrics.get("env/tool_errors"):
                shares.append(f"tool errors {errors / metrics['env/tool_calls']:.0%}")
            shares += [f"{word} {metrics[key]:.0%}" for word, key in LEFT_OUT.items() if metrics.get(key)]
            first = [f"{name} {metrics[key]:.3f}"] if key in metrics else []
            text = "  ".join([*first, *shares, f"padding {metrics['padding/ratio']:.1%}"])
            text += f"  {metrics['time/step']:.1f} s/step"
            for task in self._bar.task_ids:
                self._bar.update(task, completed=step, description=text)
            due = time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES or step == self._steps
            if self._bar.disable and due:
                self._last_line = time.monotonic()
                self.say(f"step {step}/{self._steps}  {text}")
        if held_out := [f"{key} {value:.3f}" for key, value in metrics.items() if _is_headline(key, value)]:
            self.say(f"step {step}  {'  '.join(held_out)}")

    def stop(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def ending(
        self,
        history: list[dict[str, float]],
        before: str | None,
        after: tuple[str, str] | None,
        saved: dict[str, Path],
    ) -> None:
        """`after` is a prompt and its completion, and `before` the starting model's."""
        facts = {}
        if before is not None and after:
            prompt = after[0] if len(after[0]) < 200 else f"...{after[0][-200:]}"
            facts = {"prompt": repr(prompt), "before": repr(before), "after": repr(after[1])}
        computed, by_global, real = (
            sum(line.get(f"padding/{name}_tokens", 0) for line in history)
            for name in ("computed", "global", "real")
        )
        if computed:
            facts["positions"] = (
                f"{computed:,} computed for {real:,} tokens; "
                f"padding=global would have computed {by_global:,} ({by_global / computed:.1f}x)"
            )
        self.facts(facts)
        for name, folder in saved.items():
            self.say(f"The {name} is in {folder}")


def _is_headline(key: str, value: float) -> bool:
    """Of the run, or of one evaluation set."""
    figures = r"reward|loss|accuracy|margin|pass@\d+" + "|unscored|dropped" * bool(value)
    return bool(re.fullmatch(rf"eval/((?!reward_)[^/]+/)?({figures})", key))
