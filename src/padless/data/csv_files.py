"""Read rows from CSV and TSV files, detecting the header's line, the delimiter and the quoting."""

import csv
import re
from collections.abc import Iterator
from itertools import islice, takewhile
from typing import IO

from padless.chat.fields import normalise_name
from padless.chat.messages import parse_messages
from padless.config import DataConfig
from padless.data.columns import get_configured_names, get_known_names
from padless.data.rows import (
    MAX_COLUMNS,
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    NumberedRows,
    Row,
    RowError,
    read_lines,
)

DELIMITERS = ",;\t|"
HEAD_LINES = 50  # the header is looked for among this many lines
_QUOTED = re.compile(r'"((?:[^"]++|"")*+)"')


def read_csv(file: IO[str], suffix: str, data: DataConfig) -> NumberedRows:
    """Yield each row with its line number. A cell stays a string, unless it holds a list of chat messages."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    head = list(islice(read_lines(file), HEAD_LINES))
    if not any(line.strip() for line in head):
        return
    header_index, delimiter = _find_header(head, "," if suffix == ".csv" else "\t", data)
    header = [cell.strip() for cell in _split_cells(head[header_index], delimiter)]
    _check_header(header, header_index + 1)
    min_cells = max((number for number, name in enumerate(header, 1) if name), default=0)
    text_name = normalise_name(data.columns.text or "text")
    text_columns = {name for name in header if normalise_name(name) == text_name}

    quoted = data.quoting != "none"
    if data.quoting == "auto" and delimiter == "\t" and '"' not in head[header_index]:
        body = islice(enumerate(read_lines(file), 1), header_index + 1, None)
        quoted = _is_tsv_quoted(body, min_cells, len(header), data, from_excel=suffix == ".txt")
    reader = csv.reader(
        islice(read_lines(file), header_index + 1, None),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=_has_space_after_delimiter(head[header_index:], delimiter),
        strict=True,
    )
    line = header_index + 2
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and cells != header:  # concatenated files repeat their header
                if len(cells) < min_cells or any(map(str.strip, cells[len(header) :])):
                    raise RowError(
                        line,
                        f"The row has {len(cells)} cells and the header has {len(header)}. Put double quotes "
                        f"around a value that holds {delimiter!r} or a line break.",
                    )
                yield line, _build_row(header, cells, text_columns)
            line = header_index + 2 + reader.line_num
    except csv.Error as error:
        bad_quotes = (
            'A quoted value is not closed where its cell ends. Inside quotes, write " as "". If quotes are '
            f"just text in this file, set {data.key('quoting')}=none."
        )
        raise RowError(line, TOO_LARGE if "field limit" in str(error) else bad_quotes) from None


def looks_like_table(head: list[str], data: DataConfig) -> bool:
    """Return whether the first lines of a `.txt` file, some of which are not blank, are a table's.

    A table has a known column name in its first line or in a tab-separated line, or two in any one line, or
    else has several lines with equally many tabs.
    """
    index, delimiter = _find_header(head, "\t", data)
    names = {normalise_name(cell) for cell in _split_cells(head[index], delimiter) if cell.strip()}
    has_tabs = delimiter == "\t" and len(names) > 1
    if known := names & get_known_names(data):
        return has_tabs or index == 0 or len(known) > 1
    tab_counts = [line.count("\t") for line in head if line.strip()]
    return has_tabs and len(tab_counts) > 1 and len(set(tab_counts)) == 1


def _build_row(header: list[str], cells: list[str], text_columns: set[str]) -> Row:
    return {
        name: cell if name in text_columns else parse_messages(cell) or cell
        for name, cell in zip(header, cells)
        if name
    }


def _check_header(header: list[str], line: int) -> None:
    names = [normalise_name(name) for name in header if name]
    if len(names) > MAX_COLUMNS:
        raise RowError(line, f"The header is over the limit of {MAX_COLUMNS:,} columns.")
    if len(set(names)) < len(names):
        raise RowError(line, f"Two columns are called {max(names, key=names.count)}.")


def _split_cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _find_header(head: list[str], default_delimiter: str, data: DataConfig) -> tuple[int, str]:
    """Return the index of the header among a file's first lines, and the delimiter.

    The header is normally the line with the most known column names, so a title above it is skipped. If that
    line looks like a data row that happens to contain such names, an earlier line is chosen.
    """
    configured, known = get_configured_names(data), get_known_names(data)
    nonblank = [index for index, line in enumerate(head) if line.strip()]

    def list_names(index: int, delimiter: str) -> list[str]:
        cells = _split_cells(head[index][:100_000], delimiter)
        return [normalise_name(cell) for cell in cells if cell.strip()]

    def score(candidate: tuple[int, str]) -> tuple[int, int, bool]:
        names = set(list_names(*candidate))
        # If no column name is recognised, prefer a line with several cells, so that the error can list them.
        return len(names & configured), len(names & known), not names & known and len(names) > 1

    def find_best(indices: list[int]) -> tuple[int, str]:
        return max(((index, mark) for index in indices for mark in default_delimiter + DELIMITERS), key=score)

    best, delimiter = find_best(nonblank)
    num_configured = score((best, delimiter))[0]
    above = nonblank[: nonblank.index(best)]
    for index in above:
        mark = find_best([index])[1]
        if score((index, mark))[:2] < (num_configured, 1):
            continue
        is_last_above = index == above[-1]
        if len(list_names(index, mark)) == 1:  # one column, or a title such as "Conversations"
            is_title = is_last_above or all(delimiter in head[later] for later in nonblank if later > best)
        else:
            same_width = len(_split_cells(head[index], mark)) == len(_split_cells(head[best], mark))
            is_title = is_last_above and not (same_width and index + 1 == best)
        if not is_title:
            return index, mark
    # If several full-width lines directly precede the best match, that match is a data row, and the first of
    # those lines is the header.
    width = max(len(list_names(best, delimiter)), 2)
    full_rows = list(takewhile(lambda i: len(list_names(i, delimiter)) >= width, reversed(range(best))))
    if len(full_rows) > 1 and not num_configured:
        return full_rows[-1], delimiter
    return best, delimiter


def _is_tsv_quoted(
    lines: Iterator[tuple[int, str]], min_cells: int, max_cells: int, data: DataConfig, from_excel: bool
) -> bool:
    """Return whether a TSV quotes its cells as CSV does, or has quotes as text. Raise if it is ambiguous."""
    # The numbers of the first lines with a cell like `"a`, `"a"` and `"a" b` respectively, or 0 for none.
    unclosed = enclosed = stray = 0
    has_csv_quotes = False  # whether some cell has quotes that only a CSV writer would have put there
    for number, line in lines:
        cells = line.rstrip("\n").split("\t")
        if line.strip() and (len(cells) < min_cells or any(cells[max_cells:])):
            return bool(unclosed) or not stray  # only a quoted line break or tab explains this line
        if unclosed or '"' not in line:
            continue
        for cell in cells:
            if not cell.startswith('"'):
                continue
            match = _QUOTED.match(cell)
            if not match:
                unclosed = number
            elif match.end() < len(cell):
                stray = stray or number
            else:
                enclosed = enclosed or number
                has_csv_quotes = has_csv_quotes or '"' in match[1] or (from_excel and "," in match[1])
    if stray and not has_csv_quotes:  # as CSV the file cannot be read at all
        return False
    if ambiguous_line := unclosed or (0 if has_csv_quotes else enclosed):
        raise RowError(
            ambiguous_line,
            f'A cell starts with ", so the quoting is ambiguous. Set {data.key("quoting")}=csv if quotes '
            f"enclose cells, as pandas and Excel write them, or {data.key('quoting')}=none if they are text.",
        )
    return True


def _has_space_after_delimiter(lines: list[str], delimiter: str) -> bool:
    """Return whether the file has a space after each delimiter, as in `a, b`, which must be stripped."""
    return all(delimiter + " " in line for line in lines[:2]) and not any(
        cell and not cell.startswith(" ") for cell in lines[0].rstrip().split(delimiter)[1:]
    )
