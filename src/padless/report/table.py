"""The figures that compare runs, the same in the terminal and on the page."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

from padless.layout.padding import work_per_distinct_token
from padless.report.runs import LoggedRun


@dataclass(frozen=True)
class Column:
    heading: str
    values: list[float | None]  # one a run
    style: str

    @property
    def cells(self) -> list[str]:
        return ["-" if value is None else format(value, self.style) for value in self.values]


def columns(runs: list[LoggedRun]) -> list[Column]:
    """The columns that at least one of the runs has a figure for."""

    def column(heading: str, key: str, reduce: Callable[[list[float]], float], style: str) -> Column:
        series = [list(run.series(key).values()) for run in runs]
        return Column(heading, [reduce(values) if values else None for values in series], style)

    def final(*choices: tuple[str, str]) -> Column:
        """The first of these metrics that any run has: held-out figures come before training ones."""
        heading, key = next(
            (each for each in choices if any(run.series(each[1]) for run in runs)), choices[0]
        )
        return column(heading, key, lambda values: values[-1], ".4f")

    positions = column("positions", "padding/computed_tokens", sum, ",.0f")
    pads = column("pads", "padding/pad_tokens", sum, ",.0f")
    ratios = [
        pad / total if total and pad is not None else None
        for pad, total in zip(pads.values, positions.values)
    ]
    table = [
        column("steps", "step", max, ",.0f"),
        Column("padding", ratios, ".1%"),
        positions,
        Column("x limit", list(map(_distance, runs)), ".2f"),
        column("s/step", "time/step", statistics.median, ".2f"),  # the first step pays for warming up
        column("peak GiB", "perf/peak_memory_gib", max, ".2f"),
        final(("eval reward", "eval/reward"), ("train reward", "reward/mean")),
    ]
    # A policy-gradient loss says nothing about how well a run did.
    if not all(
        run.series("reward/mean") for run in runs if run.series("train/loss") or run.series("eval/loss")
    ):
        table.append(final(("eval loss", "eval/loss"), ("train loss", "train/loss")))
    return [each for each in table if any(value is not None for value in each.values)]


def _distance(run: LoggedRun) -> float | None:
    """Over the steps that count distinct tokens, which those of an earlier release do not."""
    series = [run.series(f"padding/{name}_tokens") for name in ("computed", "repeated", "distinct")]
    if not (steps := series[-1]):
        return None
    return work_per_distinct_token(*(sum(each.get(step, 0) for step in steps) for each in series))
