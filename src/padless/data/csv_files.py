"""CSV and TSV, as spreadsheets save them and people type them."""

import csv
import re
from collections.abc import Iterator
from itertools import islice, takewhile
from typing import IO

from padless.chat.fields import normalise_name, parse_messages
from padless.config import DataConfig
from padless.data.columns import get_configured_names, get_known_names
from padless.data.rows import MAX_COLUMNS, MAX_ROW_CHARACTERS, TOO_LARGE, NumberedRows, RowError, read_lines

DELIMITERS = ",;\t|"
HEAD_LINES = 50  # how far down the header may be
_QUOTED = re.compile(r'"((?:[^"]++|"")*+)"')


def read_csv(file: IO[str], suffix: str, data: DataConfig) -> NumberedRows:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    head = list(islice(read_lines(file), HEAD_LINES))
    if not any(line.strip() for line in head):
        return
    start, delimiter = _find_header(head, "," if suffix == ".csv" else "\t", data)
    header = [cell.strip() for cell in _split_cells(head[start], delimiter)]
    is_headed = not start and not get_known_names(data).isdisjoint(map(normalise_name, header))
    if suffix == ".txt" and not is_headed and (delimiter != "\t" or len(header) < 2):
        raise RowError(start + 1, "A .txt file must be a table, with a header such as `text`.")
    names = [normalise_name(name) for name in header if name]
    if len(names) > MAX_COLUMNS:
        raise RowError(start + 1, f"The header is over the limit of {MAX_COLUMNS:,} columns.")
    if len(set(names)) < len(names):
        raise RowError(start + 1, f"Two columns are called {max(names, key=names.count)}.")
    width = max((place for place, name in enumerate(header, 1) if name), default=0)
    texts = {name for name in header if normalise_name(name) == normalise_name(data.columns.text or "text")}

    quoted = data.quoting != "none"
    if data.quoting == "auto" and delimiter == "\t" and '"' not in head[start]:
        body = islice(enumerate(read_lines(file), 1), start + 1, None)
        quoted = _tabs_are_quoted(body, range(width, len(header) + 1), from_excel=suffix == ".txt")
    reader = csv.reader(
        islice(read_lines(file), start + 1, None),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=_has_space_after_delimiter(head[start:], delimiter),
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
                yield (
                    number,
                    {
                        name: (name not in texts and parse_messages(cell)) or cell
                        for name, cell in zip(header, cells)
                        if name
                    },
                )
            number = start + 2 + reader.line_num
    except csv.Error as error:
        quotes = (
            'A quoted value is not closed where its cell ends. Inside quotes, write " as "". If quotes are '
            "just text in this file, set data.quoting=none."
        )
        raise RowError(number, TOO_LARGE if "field limit" in str(error) else quotes) from None


def _split_cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _find_header(head: list[str], usual_delimiter: str, data: DataConfig) -> tuple[int, str]:
    """The line and the delimiter that give the most column names, unless that line is among the rows."""
    asked, known = get_configured_names(data), get_known_names(data)
    filled = [start for start, line in enumerate(head) if line.strip()]

    def names(start: int, mark: str) -> list[str]:
        return [normalise_name(cell) for cell in _split_cells(head[start][:100_000], mark) if cell.strip()]

    def merit(candidate: tuple[int, str]) -> tuple[int, int, bool]:
        found = set(names(*candidate))
        # With no known name, a guess for the error to show.
        return len(found & asked), len(found & known), not found & known and len(found) > 1

    def best_of(starts: list[int]) -> tuple[int, str]:
        return max(((start, mark) for start in starts for mark in usual_delimiter + DELIMITERS), key=merit)

    best, delimiter = best_of(filled)
    width, above = len(names(best, delimiter)), filled[: filled.index(best)]
    for start in above:
        mark = best_of([start])[1]
        if merit((start, mark))[:2] < (merit((best, delimiter))[0], 1):
            continue
        if len(names(start, mark)) == 1:  # one column, or a title such as "Conversations"
            is_title = all(delimiter in head[later] for later in filled if later > best) or start == above[-1]
        else:
            alike = len(_split_cells(head[start], mark)) == len(_split_cells(head[best], mark))
            is_title = start == above[-1] and not (alike and start + 1 == best)
        if not is_title:
            return start, mark
    # Below an unbroken run of full rows, the line is one more of them, whatever it says.
    rows = list(takewhile(lambda start: len(names(start, delimiter)) >= max(width, 2), reversed(range(best))))
    return rows[-1] if len(rows) > 1 and not merit((best, delimiter))[0] else best, delimiter


def _tabs_are_quoted(lines: Iterator[tuple[int, str]], widths: range, from_excel: bool) -> bool:
    """Some programs quote a TSV's cells as in CSV, and others write them as they are."""
    unclosed = enclosed = stray = 0  # the first line with a cell that starts with such a quote
    needed = False  # whether some cell has quotes that only a CSV writer would have put there
    for number, line in lines:
        cells = line.rstrip("\n").split("\t")
        if line.strip() and (len(cells) < widths.start or any(cells[widths.stop - 1 :])):
            return bool(unclosed) or not stray  # only a quoted line break or tab explains this line
        for cell in cells if '"' in line and not unclosed else ():
            if not cell.startswith('"'):
                continue
            if not (match := _QUOTED.match(cell)):
                unclosed = number
            elif match.end() < len(cell):
                stray = stray or number
            else:
                enclosed = enclosed or number
                needed = needed or '"' in match[1] or (from_excel and "," in match[1])
    if stray and not needed:  # as CSV the file cannot be read at all
        return False
    if doubt := unclosed or (0 if needed else enclosed):
        raise RowError(
            doubt,
            'A cell starts with ", so the file has two readings. Set data.quoting=csv if quotes enclose '
            "cells, as pandas and Excel write them, or data.quoting=none if they are text.",
        )
    return True


def _has_space_after_delimiter(lines: list[str], delimiter: str) -> bool:
    """Whether a space follows the delimiter throughout, as in `a, b`, and so is no part of the values."""
    return all(delimiter + " " in line for line in lines[:2]) and not any(
        cell and not cell.startswith(" ") for cell in lines[0].rstrip().split(delimiter)[1:]
    )
