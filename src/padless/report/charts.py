"""Decides which charts the report's page shows, and which of them come first."""

import math
from dataclasses import dataclass, field

from markupsafe import Markup

from padless.report.comparison import Ranking, VariedSetting, group_runs, headline_columns
from padless.report.metrics import COST_SECTIONS, group_by_section, is_share, metric_title
from padless.report.runs import LoggedRun
from padless.report.svg import RunStyle, draw_curves, draw_metric_by_setting, format_number

NUM_LEADING_CURVES = 2
LEADING_COST_METRICS = ("padding/ratio", "padding/computed_tokens", "perf/tokens_per_s")


@dataclass(frozen=True)
class Chart:
    """One card on the page. Exactly one of `svg`, `bars` and `constant` is set."""

    title: str
    key: str  # the metric, or empty for a chart that compares the runs' final results
    svg: Markup | None = None
    x_label: str = "step"
    bars: dict[int, float] = field(default_factory=dict)  # each run's bar, as a fraction of the full width
    constant: str = ""  # the value of a metric that never changed
    note: str = ""


def arrange_charts(
    runs: list[LoggedRun], styles: list[RunStyle], cost_first: bool
) -> tuple[list[Chart], dict[str, list[Chart]]]:
    """Chart every metric once. Return the charts for the top of the page, and the others by section."""
    keys = {key for run in runs for key in run.logged} - {"step"}
    charts = {key: _chart_metric(key, runs, styles) for key in keys}
    leading = _leading_metrics(runs, cost_first)
    sections = {
        name: [charts[key] for key in section_keys]
        for name, section_keys in group_by_section(keys - set(leading)).items()
        if section_keys
    }
    order = sorted(sections, key=lambda name: (name in COST_SECTIONS) != cost_first)
    return [charts[key] for key in leading], {name: sections[name] for name in order}


def comparison_charts(ranking: Ranking, settings: list[VariedSetting], styles: list[RunStyle]) -> list[Chart]:
    """Plot the ranking's metric against each numeric setting, or as a bar for each run if there is none."""
    key, values = ranking.column.key, ranking.values
    if _is_constant(list(values.values())):
        return []
    percent = _is_percent(key, list(values.values()))
    charts = []
    for setting in settings:
        points = {run: (x, y) for run, y in values.items() if (x := setting.numbers[run]) is not None}
        if setting.is_numeric and len(points) == len(values) and len({x for x, _ in points.values()}) > 1:
            svg = draw_metric_by_setting(
                points,
                group_runs(settings, setting),
                styles,
                percent=percent,
                allow_log=_allows_log_scale(key),
            )
            charts.append(Chart(f"{ranking.title} by {setting.key}", "", Markup(svg), x_label=setting.key))
    if charts:
        return charts
    low, high = min(0, *values.values()), max(0, *values.values())
    bars = {run: (value - low) / (high - low) for run, value in values.items()}
    return [Chart(f"{ranking.title}, by run", "", bars=bars)]


def _leading_metrics(runs: list[LoggedRun], cost_first: bool) -> list[str]:
    """Return the metrics whose curves open the page. One that is flat in every run never does."""

    def changes(key: str) -> bool:
        return not all(_is_constant(list(run.series(key).values())) for run in runs)

    if cost_first:
        return list(filter(changes, LEADING_COST_METRICS))
    headlines = [column.key for column in headline_columns(runs)]
    # Distillation logs a reward too, but it trains on a loss and evaluates that.
    trains_on_reward = any(run.series("reward/mean") and not run.series("eval/loss") for run in runs)
    training = "reward/mean" if trains_on_reward else "train/loss"
    leading = list(filter(changes, dict.fromkeys([*headlines, training, "eval/loss"])))
    return leading[: max(NUM_LEADING_CURVES, len(headlines))]


def _chart_metric(key: str, runs: list[LoggedRun], styles: list[RunStyle]) -> Chart:
    series = [run.series(key) for run in runs]
    values = [value for points in series for value in points.values()]
    percent = _is_percent(key, values)
    diverged = [run.label for run, points in zip(runs, series) if len(points) < len(run.logged.get(key, {}))]
    note = f"Some values are NaN or infinite in {', '.join(diverged)}" if diverged else ""
    if _is_constant(values):
        constant = format_number(values[0], percent) if values else "not finite"
        return Chart(metric_title(key), key, constant=constant, note=note)
    from_zero = key.startswith(("padding/", "time/", "perf/", "mix/"))
    svg = draw_curves(series, styles, percent=percent, from_zero=from_zero, allow_log=_allows_log_scale(key))
    return Chart(metric_title(key), key, Markup(svg), note=note)


def _is_constant(values: list[float]) -> bool:
    return not values or math.isclose(min(values), max(values), rel_tol=1e-6)


def _allows_log_scale(key: str) -> bool:
    return not (is_share(key) or key.startswith("padding/") or "reward" in key)


def _is_percent(key: str, values: list[float]) -> bool:
    """Return whether to show percentages. A custom recipe's `ratio` or `accuracy` may lie outside 0 to 1."""
    return is_share(key) and all(0 <= value <= 1 for value in values)
