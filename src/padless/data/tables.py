"""CSV and TSV, as spreadsheets save them and people type them."""

import csv
import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from padless.data.rows import MAX_COLUMNS, MAX_ROW_CHARACTERS, TOO_LARGE, RowError, Rows, plain_name

DELIMITERS = ",;\t|"
HEAD_LINES = 50  # how far down the header may be


def table_rows(lines: Iterator[str], usual_delimiter: str, known: frozenset[str]) -> Rows:
    """The header is the line, and the delimiter the character, that gives the most `known` column names."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    head = list(islice(lines, HEAD_LINES))
    if not any(line.strip() for line in head):
        return
    start, delimiter = _find_header(head, usual_delimiter, known)
    header = [cell.strip() for cell in _cells(head[start], delimiter)]
    names = [plain_name(name) for name in header if name]
    if len(names) > MAX_COLUMNS:
        raise RowError(start + 1, f"The header is over the limit of {MAX_COLUMNS:,} columns.")
    if len(set(names)) < len(names):
        raise RowError(start + 1, f"Two columns are called {max(names, key=names.count)}.")
    width = max((place for place, name in enumerate(header, 1) if name), default=0)

    reader = csv.reader(
        chain(head[start + 1 :], lines),
        delimiter=delimiter,
        skipinitialspace=_is_spaced(head[start:], delimiter),
        strict=True,
    )
    number = start + 2
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and cells != header:  # concatenated files repeat their header
                if len(cells) < width or any(map(str.strip, cells[len(header) :])):
                    raise RowError(
                        number,
                        f"The row has {len(cells)} cells and the header has {len(header)}. Put double quotes "
                        f"around a value that holds {delimiter!r} or a line break.",
                    )
                yield number, {name: _value(cell) for name, cell in zip(header, cells) if name}
            number = start + 2 + reader.line_num
    except csv.Error as error:
        quotes = 'A quoted value is not closed where its cell ends. Inside quotes, write " as "".'
        raise RowError(number, TOO_LARGE if "field limit" in str(error) else quotes) from None


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _find_header(head: list[str], usual_delimiter: str, known: frozenset[str]) -> tuple[int, str]:
    def merit(candidate: tuple[int, str]) -> tuple[int, bool]:
        start, delimiter = candidate
        names = {plain_name(cell) for cell in _cells(head[start][:100_000], delimiter)}
        found = len(names & known)
        return found, not found and len(names - {""}) > 1  # with no known name, a guess for the error to show

    filled = [start for start, line in enumerate(head) if line.strip()]
    return max(((start, mark) for start in filled for mark in usual_delimiter + DELIMITERS), key=merit)


def _is_spaced(lines: list[str], delimiter: str) -> bool:
    """Whether a space follows the delimiter throughout, as in `a, b`, and so is no part of the values."""
    return all(delimiter + " " in line for line in lines[:2]) and not any(
        cell and not cell.startswith(" ") for cell in lines[0].rstrip().split(delimiter)[1:]
    )


def _value(cell: str) -> Any:
    """Text, unless the cell holds a list of messages as JSON."""
    if cell.startswith("["):
        with suppress(ValueError, RecursionError):
            turns = json.loads(cell)
            if turns and all(isinstance(turn, dict) and "role" in turn for turn in turns):
                return turns
    return cell
