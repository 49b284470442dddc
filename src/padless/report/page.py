"""`report.html`: one file, with no script and nothing to fetch."""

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

MOST_PICTURES = 4


def render_page(runs: list[LoggedRun]) -> str:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["turns"] = _turns
    environment.filters["parts"] = message_parts
    template = environment.from_string((files("padless.report") / "page.html.jinja").read_text("utf-8"))

    settings = find_varied_settings(runs)
    ranking = rank_runs(runs, settings)
    best = ranking.best if ranking else []
    styles = run_styles(len(runs), settings, best)
    cost_first = compares_speed(settings) or not headline_columns(runs)  # a dry run learns nothing
    lead, sections = arrange_charts(runs, styles, cost_first)
    html = template.render(
        runs=runs,
        recipes=sorted({run.recipe for run in runs} - {""}),
        shared=shared_overrides(runs),
        settings=settings,
        short_labels=_short_labels(runs, settings),
        ranking=ranking,
        why_not_ranked=why_not_ranked(runs, settings),
        best=best,
        summary=summarize_ranking(ranking, runs) if ranking else "",
        columns=table_columns(runs),
        styles=styles,
        cost_first=cost_first,
        lead=(comparison_charts(ranking, settings, styles) if ranking else []) + lead,
        sections=sections,
        pictures=_pictures(runs),
    )
    return printable(html)


def _short_labels(runs: list[LoggedRun], settings: list[VariedSetting]) -> list[str]:
    """`lr=0.001 rank=8`, so that a grid's key leaves room for the charts. The title has the whole keys."""
    labels = [run.label for run in runs]
    names = {setting.key: setting.key.rpartition(".")[2] for setting in settings}
    if 1 < len(names) == len(set(names.values())):
        for key, name in names.items():
            labels = [f" {label}".replace(f" {key}=", f" {name}=").lstrip() for label in labels]
    return labels


def _pictures(runs: list[LoggedRun]) -> list[tuple[list[int], Markup]]:
    """Each different picture once, with the numbers of the runs that it is true of."""
    pictures = [run.picture for run in runs]
    different = [
        picture for number, picture in enumerate(pictures) if picture and picture not in pictures[:number]
    ]
    return [
        (
            [number for number, each in enumerate(pictures) if each == picture],
            Markup(draw_layout_picture(picture)),
        )
        for picture in different[:MOST_PICTURES]
    ]


def _turns(prompt: Any) -> list[tuple[str, Any]]:
    if not isinstance(prompt, list):
        return [("", prompt)]
    return [(message.get("role", ""), message.get("content") or "") for message in prompt]


# MERGED: The end of a sweep, and `padless report`: one table and one page.

NOTE_WIDTH = 300  # the page has all of it


def write_report(folders: list[Path], page: Path) -> None:
    """Print a table of the runs in or under `folders`, and write their page."""
    runs = sort_runs(find_runs(folders))
    ranking = rank_runs(runs, find_varied_settings(runs))
    terminal = console()
    terminal.print(_table(runs, ranking.best if ranking else [], narrow=terminal.width < 110))
    if ranking:
        terminal.print(
            printable(" ".join([summarize_ranking(ranking, runs), *ranking.caveats])), soft_wrap=True
        )
    elif why := why_not_ranked(runs, find_varied_settings(runs)):
        terminal.print(why, soft_wrap=True)
    for run in runs:
        for note in run.notes:
            terminal.print(printable(f"{run.label}: {_one_line(note)}"), soft_wrap=True)
    html = render_page(runs)
    try:
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_text(html, encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {page}: {error.strerror}.") from error
    terminal.print(printable(f"Report: {page}"), soft_wrap=True)


def _one_line(note: str) -> str:
    line = " ".join(note.split())
    return line if len(line) <= NOTE_WIDTH else f"{line[:NOTE_WIDTH]}..."


def _table(runs: list[LoggedRun], best: list[int], narrow: bool) -> Table:
    figures = table_columns(runs)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    table.add_column("run", overflow="fold")
    if marked := any(run.status for run in runs):
        table.add_column("status", width=max(len(run.status) for run in runs))
    for column in figures:
        # A narrow terminal wraps the labels and the headings, never a figure.
        width = max(map(len, [*column.cells, *(column.heading.split() if narrow else [column.heading])]))
        table.add_column(printable(column.heading), justify="right", width=width)
    for number, (run, *cells) in enumerate(zip(runs, *(column.cells for column in figures))):
        label = run.label.replace("padding=auto", f"padding=auto ({run.layout or '?'})")
        status = [run.status or "-"] if marked else []
        table.add_row(printable(label), *status, *cells, style="bold green" if number in best else None)
    return table
