"""Writes a report on some runs: a table in the terminal, and an HTML page that needs no script or network."""

import math
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup
from rich import box
from rich.table import Table

from padless.chat.call_tree import find_branches
from padless.chat.readable import ImageLabel, message_parts
from padless.errors import UserError
from padless.images.decode import to_data_url
from padless.logging.thumbnails import find_thumbnail
from padless.report.comparison import (
    Ranking,
    VariedSetting,
    compares_speed,
    find_varied_settings,
    group_runs,
    headline_columns,
    rank_runs,
    sort_runs,
    summarize_ranking,
    table_columns,
    why_not_ranked,
)
from padless.report.layout_picture import draw_layout_picture
from padless.report.metrics import COST_SECTIONS, group_by_section, is_share, metric_title
from padless.report.runs import LoggedRun, find_runs, shared_overrides
from padless.report.svg import RunStyle, draw_curves, draw_metric_by_setting, format_number, run_styles
from padless.terminal import console, printable

MAX_LAYOUT_PICTURES = 4
MAX_NOTE_CHARACTERS = 300  # in the terminal; the page shows the whole note
NARROW_TERMINAL = 110

NUM_LEADING_CURVES = 2
LEADING_COST_METRICS = ("padding/ratio", "padding/computed_tokens", "perf/tokens_per_s")


def write_report(folders: list[Path], page: Path) -> None:
    """Print a table of the runs in or under `folders`, and write their HTML report to `page`."""
    runs = sort_runs(find_runs(folders))
    settings = find_varied_settings(runs)
    ranking = rank_runs(runs, settings)

    terminal = console()
    terminal.print(_build_table(runs, ranking.best if ranking else [], terminal.width < NARROW_TERMINAL))
    if ranking:
        verdict = " ".join([summarize_ranking(ranking, runs), *ranking.caveats])
        terminal.print(printable(verdict), soft_wrap=True)
    elif reason := why_not_ranked(runs, settings):
        terminal.print(reason, soft_wrap=True)
    for run in runs:
        for note in run.notes:
            terminal.print(printable(f"{run.label}: {_shorten_to_one_line(note)}"), soft_wrap=True)

    html = render_page(runs)
    try:
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_text(html, encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {page}: {error.strerror}.") from error
    terminal.print(printable(f"Report: {page}"), soft_wrap=True)


def render_page(runs: list[LoggedRun]) -> str:
    """Return the report's HTML. Jinja escapes all text that comes from users."""
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["turns"] = _prompt_turns
    environment.filters["parts"] = message_parts
    environment.filters["thumbnail"] = _embed_thumbnail
    environment.filters["branches"] = find_branches
    template = environment.from_string((files("padless.report") / "page.html.jinja").read_text("utf-8"))

    settings = find_varied_settings(runs)
    ranking = rank_runs(runs, settings)
    best = ranking.best if ranking else []
    styles = run_styles(len(runs), settings, best)
    cost_first = compares_speed(settings) or not headline_columns(runs)  # dry runs have no headline metric
    leading_charts, sections = arrange_charts(runs, styles, cost_first)
    if ranking:
        leading_charts = comparison_charts(ranking, settings, styles) + leading_charts
    html = template.render(
        runs=runs,
        recipes=sorted({run.recipe for run in runs} - {""}),
        shared=shared_overrides(runs),
        settings=settings,
        short_labels=_shorten_labels(runs, settings),
        ranking=ranking,
        why_not_ranked=why_not_ranked(runs, settings),
        best=best,
        summary=summarize_ranking(ranking, runs) if ranking else "",
        columns=table_columns(runs),
        styles=styles,
        cost_first=cost_first,
        leading_charts=leading_charts,
        sections=sections,
        pictures=_draw_distinct_pictures(runs),
    )
    return printable(html)


def _build_table(runs: list[LoggedRun], best: list[int], narrow: bool) -> Table:
    columns = table_columns(runs)
    has_status = any(run.status for run in runs)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    table.add_column("run", overflow="fold")
    if has_status:
        table.add_column("status", width=max(len(run.status) for run in runs))
    for column in columns:
        # A narrow terminal wraps labels and headings, but never a number.
        heading_lines = column.heading.split() if narrow else [column.heading]
        width = max(map(len, [*column.cells, *heading_lines]))
        table.add_column(printable(column.heading), justify="right", width=width)
    for index, (run, *cells) in enumerate(zip(runs, *(column.cells for column in columns))):
        label = run.label.replace("padding=auto", f"padding=auto ({run.layout or '?'})")
        status = [run.status or "-"] if has_status else []
        table.add_row(printable(label), *status, *cells, style="bold green" if index in best else None)
    return table


def _shorten_to_one_line(note: str) -> str:
    line = " ".join(note.split())
    return line if len(line) <= MAX_NOTE_CHARACTERS else f"{line[:MAX_NOTE_CHARACTERS]}..."


def _shorten_labels(runs: list[LoggedRun], settings: list[VariedSetting]) -> list[str]:
    """Return each run's label for the chart legend.

    If the runs differ in several settings, keys are shortened: `optimizer.lr=0.001` becomes `lr=0.001`.
    """
    labels = [run.label for run in runs]
    short_keys = {setting.key: setting.key.rpartition(".")[2] for setting in settings}
    is_unambiguous = len(set(short_keys.values())) == len(short_keys)
    if len(short_keys) > 1 and is_unambiguous:
        for key, short_key in short_keys.items():
            labels = [f" {label}".replace(f" {key}=", f" {short_key}=").lstrip() for label in labels]
    return labels


def _draw_distinct_pictures(runs: list[LoggedRun]) -> list[tuple[list[int], Markup]]:
    """Return SVG pictures of the runs' first batches under each `padding` setting.

    Runs with the same picture share one, so each comes with the indices of its runs. Only a few are drawn.
    """
    pictures = [run.picture for run in runs]
    drawn: list[tuple[list[int], Markup]] = []
    for index, picture in enumerate(pictures):
        if picture and picture not in pictures[:index] and len(drawn) < MAX_LAYOUT_PICTURES:
            same = [run for run, other in enumerate(pictures) if other == picture]
            drawn.append((same, Markup(draw_layout_picture(picture))))
    return drawn


def _prompt_turns(prompt: Any) -> list[tuple[str, list[tuple[str, str]]]]:
    """Return the role and the content's parts of each message of a prompt. Plain text has an empty role."""
    messages = prompt if isinstance(prompt, list) else [{"content": prompt}]
    return [(each.get("role", ""), message_parts({"content": each.get("content")})) for each in messages]


def _embed_thumbnail(image: ImageLabel, run: LoggedRun) -> str:
    """Return a logged image's thumbnail as a data URL, or "" if the run kept none."""
    file = find_thumbnail(run.folder, image.part)
    return to_data_url(file.read_bytes(), "image/jpeg") if file else ""


@dataclass(frozen=True)
class Chart:
    """One chart on the report's page. Exactly one of `svg`, `bars` and `constant` is set."""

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
    others = group_by_section(keys - set(leading))
    sections = {name: [charts[key] for key in members] for name, members in others.items() if members}
    order = sorted(sections, key=lambda name: (name in COST_SECTIONS) != cost_first)
    return [charts[key] for key in leading], {name: sections[name] for name in order}


def comparison_charts(ranking: Ranking, settings: list[VariedSetting], styles: list[RunStyle]) -> list[Chart]:
    """Return charts of the metric that ranks the runs, one against each numeric setting that they vary.

    If the runs vary no numeric setting, the result is one bar chart with a bar for each run.
    """
    key, values = ranking.column.key, ranking.values
    if _is_constant(list(values.values())):
        return []
    percent, allow_log = _is_percent(key, list(values.values())), _allows_log_scale(key)
    charts = []
    for setting in settings:
        points = {run: (x, y) for run, y in values.items() if (x := setting.numbers[run]) is not None}
        if setting.is_numeric and len(points) == len(values) and len({x for x, _ in points.values()}) > 1:
            groups = group_runs(settings, setting)
            svg = draw_metric_by_setting(points, groups, styles, percent=percent, allow_log=allow_log)
            charts.append(Chart(f"{ranking.title} by {setting.key}", "", Markup(svg), x_label=setting.key))
    if charts:
        return charts
    low, high = min(0, *values.values()), max(0, *values.values())
    bars = {run: (value - low) / (high - low) for run, value in values.items()}
    return [Chart(f"{ranking.title}, by run", "", bars=bars)]


def _leading_metrics(runs: list[LoggedRun], cost_first: bool) -> list[str]:
    """Return the metrics to plot at the top of the page, except those that are constant in every run."""

    def changes(key: str) -> bool:
        return not all(_is_constant(list(run.series(key).values())) for run in runs)

    if cost_first:
        return list(filter(changes, LEADING_COST_METRICS))
    headlines = [column.key for column in headline_columns(runs)]
    # Distillation logs a reward too, but trains on a loss. It is recognised by its `eval/loss`.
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
