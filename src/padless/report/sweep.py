"""The end of a sweep, and `padless report`: one table and one page."""

from pathlib import Path

from rich import box
from rich.table import Table

from padless.errors import UserError
from padless.report.page import render_page
from padless.report.runs import LoggedRun, find_runs
from padless.report.table import columns
from padless.terminal import console, printable

NOTE_WIDTH = 300  # the page has all of it


def report(folders: list[Path], page: Path) -> None:
    """Print a table of the runs in or under `folders`, and write their page."""
    runs = find_runs(folders)
    terminal = console()
    terminal.print(_table(runs, narrow=terminal.width < 110))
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


def _table(runs: list[LoggedRun], narrow: bool) -> Table:
    figures = columns(runs)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    table.add_column("run", overflow="fold")
    if marked := any(run.status for run in runs):
        table.add_column("status", width=max(len(run.status) for run in runs))
    for column in figures:
        # A narrow terminal wraps the labels and the headings, never a figure.
        width = max(map(len, [*column.cells, *(column.heading.split() if narrow else [column.heading])]))
        table.add_column(column.heading, justify="right", width=width)
    for run, *cells in zip(runs, *(column.cells for column in figures)):
        label = run.label.replace("padding=auto", f"padding=auto ({run.layout or '?'})")
        table.add_row(printable(label), *([run.status or "-"] if marked else []), *cells)
    return table
