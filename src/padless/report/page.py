"""Writes a report on some runs: a table in the terminal, and an HTML page that needs no script or network."""

from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup
from rich import box
from rich.table import Table

from padless.errors import UserError
from padless.logging.dialogue import message_parts
from padless.report.charts import arrange_charts, comparison_charts
from padless.report.comparison import (
    VariedSetting,
    compares_speed,
    find_varied_settings,
    headline_columns,
    rank_runs,
    sort_runs,
    summarize_ranking,
    table_columns,
    why_not_ranked,
)
from padless.report.layout_picture import draw_layout_picture
from padless.report.runs import LoggedRun, find_runs, shared_overrides
from padless.report.svg import run_styles
from padless.terminal import console, printable

MAX_LAYOUT_PICTURES = 4
MAX_NOTE_CHARACTERS = 300  # in the terminal; the page shows the whole note
NARROW_TERMINAL = 110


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
    """Return the legend's labels. With several settings they use `lr=0.001` for `optimizer.lr=0.001`."""
    labels = [run.label for run in runs]
    short_keys = {setting.key: setting.key.rpartition(".")[2] for setting in settings}
    is_unambiguous = len(set(short_keys.values())) == len(short_keys)
    if len(short_keys) > 1 and is_unambiguous:
        for key, short_key in short_keys.items():
            labels = [f" {label}".replace(f" {key}=", f" {short_key}=").lstrip() for label in labels]
    return labels


def _draw_distinct_pictures(runs: list[LoggedRun]) -> list[tuple[list[int], Markup]]:
    """Return the first few distinct layout pictures as SVG, each with the indices of its runs."""
    pictures = [run.picture for run in runs]
    distinct = [
        picture for index, picture in enumerate(pictures) if picture and picture not in pictures[:index]
    ]
    return [
        (
            [index for index, other in enumerate(pictures) if other == picture],
            Markup(draw_layout_picture(picture)),
        )
        for picture in distinct[:MAX_LAYOUT_PICTURES]
    ]


def _prompt_turns(prompt: Any) -> list[tuple[str, Any]]:
    """Return a prompt as (role, content) pairs. A plain text prompt is one pair with an empty role."""
    if not isinstance(prompt, list):
        return [("", prompt)]
    return [(message.get("role", ""), message.get("content") or "") for message in prompt]
