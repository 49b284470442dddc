"""The end of a sweep, and `padless report`: one table and one page."""

from pathlib import Path

from rich import box
from rich.table import Table

from padless.errors import UserError
from padless.report.page import render_page
from padless.report.ranking import rank, summary, why_not_ranked
from padless.report.runs import LoggedRun, find_runs
from padless.report.table import columns
from padless.report.varied import in_order, varied
from padless.terminal import console, printable

NOTE_WIDTH = 300  # the page has all of it


def report(folders: list[Path], page: Path) -> None:
    """Print a table of the runs in or under `folders`, and write their page."""
    runs = in_order(find_runs(folders))
    ranking = rank(runs, varied(runs))
    terminal = console()
    terminal.print(_table(runs, ranking.best if ranking else [], narrow=terminal.width < 110))
    if ranking:
        terminal.print(printable(" ".join([summary(ranking, runs), *ranking.caveats])), soft_wrap=True)
    elif why := why_not_ranked(runs, varied(runs)):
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
    figures = columns(runs)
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
