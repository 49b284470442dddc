"""What a run prints: the progress line, evaluation results, and the tables at the start and the end."""

import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TextIO, cast

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column, Table

from padless.config.sources import is_source_name
from padless.terminal import PROGRESS_LINE_SECONDS, GuardedStdout, console, printable

PROMPT_CHARACTERS = 200  # the closing table shows only the end of a longer prompt
# Each item of the progress line is shown if the step has its metric.
PROGRESS_ITEMS = {
    "train/accuracy": "accuracy {:.0%}",
    "train/kl": "KL {:.4f}",
    "rollout/length": "length {:.1f} tokens",
    "rollout/turns": "turns {:.1f}",
    "rollout/truncated": "truncated {:.0%}",
    "rollout/equal_groups": "groups with equal rewards {:.0%}",
}
# The progress line shows these metrics only if they are above 0.
PROBLEM_ITEMS = {
    "rollout/unscored": "samples with no reward {:.0%}",
    "rollout/failed": "failed episodes {:.0%}",
    "rollout/dropped": "prompts too long {:.0%}",
}


class RunConsole:
    """Prints a run's progress: as a bar on a terminal, and otherwise as a plain line every few seconds."""

    def __init__(self, shown: bool, on_closed: Callable[[], None]) -> None:
        """Print nothing unless `shown`. Call `on_closed` if stdout's pipe closes, as with `| head`."""
        self._console = console()
        output = sys.stdout if isinstance(sys.stdout, GuardedStdout) else GuardedStdout(sys.stdout)
        output.when_closed(on_closed)
        self._console.file = cast(TextIO, output)
        self._console.quiet = not shown
        self._bar = Progress(
            BarColumn(10),
            MofNCompleteColumn(table_column=Column(no_wrap=True)),
            TimeRemainingColumn(table_column=Column(no_wrap=True)),
            TextColumn("{task.description}", markup=False, table_column=Column()),  # wraps if it is long
            console=self._console,
            disable=not self._console.is_terminal,
            refresh_per_second=1,
        )
        self._total_steps = 0
        self._last_line_time = -PROGRESS_LINE_SECONDS - 1

    def say(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True)

    def print_table(self, rows: dict[str, str]) -> None:
        table = Table.grid(padding=(0, 2))
        table.add_column(style="bold")
        table.add_column(overflow="fold")
        for name, text in rows.items():
            table.add_row(name, printable(text))
        self._console.print(table)

    def start(self, steps_done: int, total_steps: int) -> None:
        """Show the progress bar, unless no step is left or it is shown already."""
        self._total_steps = total_steps
        if steps_done < total_steps and not self._bar.task_ids:
            self._bar.add_task("", total=total_steps, completed=steps_done)
            self._bar.start()

    def set_total_steps(self, total_steps: int) -> None:
        """Change the number of steps that the bar counts up to."""
        self._total_steps = total_steps
        for task in self._bar.task_ids:
            self._bar.update(task, total=total_steps)

    def show_step(self, metrics: dict[str, float]) -> None:
        """Show one line of `metrics.jsonl`: the step's progress, and its evaluation if it has one."""
        step = int(metrics["step"])
        if "time/step" in metrics:
            text = format_progress(metrics)
            for task in self._bar.task_ids:
                self._bar.update(task, completed=step, description=text)
            is_due = time.monotonic() - self._last_line_time > PROGRESS_LINE_SECONDS
            if self._bar.disable and (is_due or step == self._total_steps):
                self._last_line_time = time.monotonic()
                self.say(f"step {step}/{self._total_steps}  {text}")
        if results := [f"{key} {value:.3f}" for key, value in metrics.items() if _is_main_result(key, value)]:
            self.say(f"step {step}  {'  '.join(results)}")

    def stop(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def print_closing_table(
        self,
        history: list[dict[str, float]],
        before: str | None,
        after: tuple[str, str] | None,
        saved: dict[str, Path],
    ) -> None:
        """Print the end-of-run summary: a sample reply, the token counts, and where each model was saved.

        `after` is a prompt with the trained model's completion, and `before` the starting model's completion.
        """
        rows = {}
        if before is not None and after:
            prompt, completion = after
            if len(prompt) >= PROMPT_CHARACTERS:
                prompt = f"...{prompt[-PROMPT_CHARACTERS:]}"
            rows = {
                "example prompt": repr(prompt),
                "reply before training": repr(before),
                "reply after training": repr(completion),
            }
        computed, padded, real = (
            sum(line.get(f"padding/{name}_tokens", 0) for line in history)
            for name in ("computed", "global", "real")
        )
        if computed:
            rows["tokens computed"] = (
                f"{computed:,}, for sequences of {real:,} tokens in all. Padding each step to its longest "
                f"sequence (padding=global) would have computed {padded:,} ({padded / computed:.1f}x)"
            )
        self.print_table(rows)
        for name, folder in saved.items():
            self.say(f"The {name} is in {folder}")


def format_progress(metrics: dict[str, float]) -> str:
    """Return the text of the progress line for one training step's metrics."""
    items = []
    if "reward/mean" in metrics:  # a policy-gradient loss says nothing about progress
        items.append(f"reward {metrics['reward/mean']:.3f}")
    elif "train/loss" in metrics:
        items.append(f"loss {metrics['train/loss']:.3f}")
    items += [text.format(metrics[key]) for key, text in PROGRESS_ITEMS.items() if key in metrics]
    if metrics.get("env/tool_calls"):
        items.append(f"tool errors {metrics.get('env/tool_errors', 0) / metrics['env/tool_calls']:.0%}")
    items += [text.format(metrics[key]) for key, text in PROBLEM_ITEMS.items() if metrics.get(key)]
    items += [f"pad tokens {metrics['padding/ratio']:.1%}", f"{metrics['time/step']:.1f} s/step"]
    return "  ".join(items)


def _is_main_result(key: str, value: float) -> bool:
    """Return whether an `eval/...` metric is one of the few that are printed to the terminal."""
    match = re.fullmatch(r"eval/(?:([^/]+)/)?([^/]+)", key)
    if not match or (match[1] and not is_source_name(match[1])):
        return False
    if match[2] in ("unscored", "dropped", "failed"):
        return bool(value)
    return bool(re.fullmatch(r"reward|loss|accuracy|margin|pass@\d+", match[2]))
