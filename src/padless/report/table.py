"""The figures that compare runs, the same in the terminal and on the page."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

from padless.config.headline import TRAINING, lower_is_better
from padless.layout.padding import work_per_distinct_token
from padless.report.runs import LoggedRun
from padless.report.varied import compares_speed, varied

Reduce = Callable[[list[float]], float]


@dataclass(frozen=True)
class Column:
    heading: str
    values: list[float | None]  # one a run
    style: str
    key: str = ""  # the metric that it sums up
    lower_is_better: bool = True

    @property
    def cells(self) -> list[str]:
        return ["-" if value is None else format(value, self.style) for value in self.values]


def columns(runs: list[LoggedRun]) -> list[Column]:
    """Those that at least one of the runs has a figure for, starting with what the runs compare."""
    learning = headline_columns(runs)
    if [column.key for column in learning] != ["eval/loss"]:
        learning = [column for column in learning if column.key != "eval/loss"]
        learning += _filled(_column(runs, "eval loss", "eval/loss", lambda values: values[-1], ".4f"))
    steps = _filled(_column(runs, "steps", "step", max, ",.0f"))
    if compares_speed(varied(runs)):
        return steps + cost_columns(runs) + learning
    return learning + steps + cost_columns(runs)


def headline_columns(runs: list[LoggedRun]) -> list[Column]:
    """One, unless the runs are judged by different figures. Training's count only if nothing was held out."""
    keys = list(dict.fromkeys(run.headline.key for run in runs if run.headline))
    return [
        Column(
            "train reward" if key == "reward/mean" else key.replace("/", " "),
            [run.headline.value if run.headline and run.headline.key == key else None for run in runs],
            ".4f",
            key,
            lower_is_better(key),
        )
        for key in [key for key in keys if key not in TRAINING] or keys
    ]


def cost_columns(runs: list[LoggedRun]) -> list[Column]:
    positions = _column(runs, "positions", "padding/computed_tokens", sum, ",.0f")
    pads = _column(runs, "pads", "padding/pad_tokens", sum, ",.0f")
    ratios = [
        pad / total if total and pad is not None else None
        for pad, total in zip(pads.values, positions.values)
    ]
    return _filled(
        Column("padding", ratios, ".1%"),
        positions,
        Column("x limit", list(map(_distance, runs)), ".2f"),
        _column(runs, "s/step", "time/step", statistics.median, ".3f"),  # the first step pays for warming up
        Column("tokens/s", list(map(_tokens_a_second, runs)), ",.0f", "perf/tokens_per_s", False),
        _column(runs, "peak GiB", "perf/peak_memory_gib", max, ".2f"),
    )


def positions_a_token(runs: list[LoggedRun]) -> Column:
    """Runs whose samplers drew other rows have other totals, so work is compared for each real token."""
    computed, real = (_column(runs, "", f"padding/{name}_tokens", sum, "") for name in ("computed", "real"))
    ratios = [done / given if done and given else None for done, given in zip(computed.values, real.values)]
    return Column("positions a token", ratios, ".3f", computed.key)


def _tokens_a_second(run: LoggedRun) -> float | None:
    """Real tokens over seconds, without the first step unless it is the only one."""
    seconds, rates = run.series("time/step"), run.series("perf/tokens_per_s")
    tokens = {step: rates[step] * seconds[step] for step in rates.keys() & seconds.keys()}
    tokens |= run.series("padding/real_tokens")
    steps = [step for step in seconds if step in tokens]
    steps = steps[1:] or steps
    total = sum(seconds[step] for step in steps)
    return sum(tokens[step] for step in steps) / total if total else None


def _column(runs: list[LoggedRun], heading: str, key: str, reduce: Reduce, style: str) -> Column:
    series = [list(run.logged.get(key, {}).values()) for run in runs]
    return Column(heading, [reduce(values) if values else None for values in series], style, key)


def _filled(*table: Column) -> list[Column]:
    return [column for column in table if any(value is not None for value in column.values)]


def _distance(run: LoggedRun) -> float | None:
    """Over the steps that count distinct tokens, which those of an earlier release do not."""
    series = [run.series(f"padding/{name}_tokens") for name in ("computed", "repeated", "distinct")]
    if not (steps := series[-1]):
        return None
    return work_per_distinct_token(*(sum(each.get(step, 0) for step in steps) for each in series))
