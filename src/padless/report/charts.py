"""Which charts the page has, and which of them lead."""

import math
from dataclasses import dataclass, field

from markupsafe import Markup

from padless.report.comparison import Ranking, VariedSetting, group_runs, headline_columns
from padless.report.metrics import COST_SECTIONS, group_by_section, is_share, metric_title
from padless.report.runs import LoggedRun
from padless.report.svg import RunStyle, draw_curves, draw_metric_by_setting, format_number

LEADING_CURVES = 2
COSTS = ("padding/ratio", "padding/computed_tokens", "perf/tokens_per_s")


@dataclass(frozen=True)
class Chart:
    """Has one of `svg`, `bars` and `constant`."""

    title: str
    key: str
    svg: Markup | None = None
    along: str = "step"
    bars: dict[int, float] = field(default_factory=dict)  # by run, as shares of the longest
    constant: str = ""  # the one value that was ever logged
    note: str = ""


def arrange_charts(
    runs: list[LoggedRun], styles: list[RunStyle], cost_first: bool
) -> tuple[list[Chart], dict[str, list[Chart]]]:
    """The curves that lead, and all others by section. Every metric is there once."""
    keys = {key for run in runs for key in run.logged} - {"step"}
    charts = {key: _chart(key, runs, styles) for key in keys}

    def has_a_course(key: str) -> bool:
        return not all(_is_constant(list(run.series(key).values())) for run in runs)

    if cost_first:
        leading = list(filter(has_a_course, COSTS))
    else:
        headlines = [column.key for column in headline_columns(runs)]
        rewarded = any(run.series("reward/mean") for run in runs if not run.series("eval/loss"))
        training = ["reward/mean" if rewarded else "train/loss"]
        leading = list(filter(has_a_course, dict.fromkeys([*headlines, *training, "eval/loss"])))
        leading = leading[: max(LEADING_CURVES, len(headlines))]

    sections = {
        name: [charts[key] for key in own] for name, own in group_by_section(keys - {*leading}).items() if own
    }
    order = sorted(sections, key=lambda name: (name in COST_SECTIONS) != cost_first)
    return [charts[key] for key in leading], {name: sections[name] for name in order}


def comparison_charts(ranking: Ranking, settings: list[VariedSetting], styles: list[RunStyle]) -> list[Chart]:
    """The figure that ranks the runs: against each numeric setting, or else as a bar for each run."""
    key, figures = ranking.column.key, ranking.figures
    if _is_constant(list(figures.values())):
        return []
    percent = _is_percent(key, list(figures.values()))
    charts = []
    for setting in settings:
        points = {run: (x, y) for run, y in figures.items() if (x := setting.numbers[run]) is not None}
        if setting.is_numeric and len(points) == len(figures) and len({x for x, _ in points.values()}) > 1:
            svg = draw_metric_by_setting(
                points, group_runs(settings, setting), styles, percent=percent, may_log=_may_log(key)
            )
            charts.append(Chart(f"{ranking.title} by {setting.key}", "", Markup(svg), along=setting.key))
    low, high = min(0, *figures.values()), max(0, *figures.values())
    bars = {run: (figure - low) / (high - low) for run, figure in figures.items()}
    return charts or [Chart(f"{ranking.title}, by run", "", bars=bars)]


def _chart(key: str, runs: list[LoggedRun], styles: list[RunStyle]) -> Chart:
    series = [run.series(key) for run in runs]
    values = [value for points in series for value in points.values()]
    percent = _is_percent(key, values)
    broken = [run.label for run, points in zip(runs, series) if len(points) < len(run.logged.get(key, {}))]
    note = f"Not always finite in {', '.join(broken)}" if broken else ""
    if _is_constant(values):
        constant = format_number(values[0], percent) if values else "not finite"
        return Chart(metric_title(key), key, constant=constant, note=note)
    from_zero = key.startswith(("padding/", "time/", "perf/", "mix/"))
    svg = draw_curves(series, styles, percent=percent, from_zero=from_zero, may_log=_may_log(key))
    return Chart(metric_title(key), key, Markup(svg), note=note)


def _is_constant(values: list[float]) -> bool:
    return not values or math.isclose(min(values), max(values), rel_tol=1e-6)


def _may_log(key: str) -> bool:
    return not (is_share(key) or key.startswith("padding/") or "reward" in key)


def _is_percent(key: str, values: list[float]) -> bool:
    """A recipe's own `ratio` or `accuracy` need not be a share."""
    return is_share(key) and all(0 <= value <= 1 for value in values)
