"""Stream rows from JSON files: JSON Lines, an array of objects, or indented objects one after another.

The layout is detected from the content, whatever the file's name. The standard library parses each row, and
this module only moves from one row to the next. Streaming parsers such as ijson do not fit: they reject the
NaN that pandas writes, change how a number is spelled, and give no line number for a row.
"""

import json
import re
from collections.abc import Iterable
from itertools import chain, islice
from typing import IO, Any

from padless.chat.fields import format_names, normalise_name
from padless.data.rows import (
    JSON_DECODER,
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    NumberedRows,
    Row,
    RowError,
    check_encoding,
    read_lines,
)

BLOCK_CHARACTERS = 1_000_000
_SPACE = re.compile(r"[\s\ufeff]*")


def read_json(file: IO[str], known_columns: frozenset[str]) -> NumberedRows:
    """Yield each row with its line number.

    A file with a single JSON object may be one row, or a wrapper around all rows such as `{"data": [...]}`.
    Whether the object has any of `known_columns` helps to decide which.
    """
    start = file.read(BLOCK_CHARACTERS).lstrip("\ufeff \t\n")
    is_array = start.startswith("[")
    first_line, newline, _ = start.partition("\n")
    is_multiline = is_array or (newline and _is_unfinished(first_line))
    rows = _read_multiline_json(file) if is_multiline else _read_json_lines(file)
    try:
        first = list(islice(rows, 2))
    except RowError as error:
        if str(error) != TOO_LARGE or is_array or error.number > 1:
            raise
        advice = "If this object holds all the rows, save one a line (pandas: orient='records', lines=True)."
        raise RowError(error.number, f"{TOO_LARGE} {advice}") from None
    if len(first) == 1 and not is_array:
        line, wrapper = first[0]
        wrapped = _unwrap_rows(line, wrapper, known_columns)
        if wrapped is not None:
            yield from ((f"{line}, row {number}", row) for number, row in enumerate(wrapped, 1))
            return
    yield from chain(first, rows)


def _is_unfinished(line: str) -> bool:
    """Return whether the line is the valid start of a JSON value that continues on the next line."""
    try:
        JSON_DECODER.raw_decode(line)
    except (ValueError, RecursionError) as error:
        return getattr(error, "pos", 0) >= len(line.rstrip())
    return False


def _read_json_lines(file: IO[str]) -> NumberedRows:
    for number, line in enumerate(read_lines(file), 1):
        if line := line.strip():
            row, end = _decode_row(line, 0, number)
            if end < len(line):
                raise RowError(number, f"There is more after the JSON object, at character {end + 1}.")
            yield number, row


def _read_multiline_json(file: IO[str]) -> NumberedRows:
    """Yield the objects of an array, or indented objects that follow one another."""
    buffer = _TextBuffer(file)
    next_char = buffer.skip_space(0)
    is_array = next_char == "["
    if is_array:
        next_char = buffer.skip_space(buffer.position + 1)
    while next_char not in ("", "]"):
        row, end = _decode_row(buffer.text, buffer.position, buffer.line, buffer.start_column)
        yield buffer.line, row
        next_char = buffer.skip_space(end)
        if next_char == ",":
            next_char = buffer.skip_space(buffer.position + 1)
    is_closed = next_char == "]"
    if is_closed != is_array or (is_closed and buffer.skip_space(buffer.position + 1)):
        raise RowError(buffer.line, "A JSON array file must hold exactly one array, and end with its `]`.")


def _decode_row(text: str, start: int, line: int, start_column: int = 0) -> tuple[Row, int]:
    """Parse the object at `text[start]`, which is on `line` of the file. Return it and its end in `text`.

    `start_column` is how far into its line `text` itself begins, for the position in an error.
    """
    try:
        row, end = JSON_DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        reached = len(text) if error.msg.startswith("Unterminated") else error.pos
        if reached - start > MAX_ROW_CHARACTERS:
            raise RowError(line, TOO_LARGE) from None
        error_line = line + text.count("\n", start, error.pos)
        column = error.colno + start_column if error.lineno == 1 else error.colno
        raise RowError(error_line, f"Not valid JSON: {error.msg} (character {column}).") from None
    except (ValueError, RecursionError):
        raise RowError(line, "The JSON is nested too deeply or holds too long a number.") from None
    if not isinstance(row, dict):
        raise RowError(line, 'A row must be a JSON object, such as {"prompt": ...}.')
    if end - start > MAX_ROW_CHARACTERS:
        raise RowError(line, TOO_LARGE)
    return row, end


class _TextBuffer:
    """A sliding window over a text file, refilled so that the next row is always wholly in memory."""

    def __init__(self, file: IO[str]) -> None:
        file.seek(0)
        self._file, self._at_eof = file, False
        self.text, self.position = "", 0
        self.line = 1  # the file's line at `position`
        self.start_column = 0  # how far into its line `text` begins
        self._refill()

    def skip_space(self, start: int) -> str:
        """Move to the first character from `start` on that is no space. Return it, or "" at the end."""
        end = _SPACE.match(self.text, start).end()  # type: ignore[union-attr]
        if end - start > MAX_ROW_CHARACTERS:
            raise RowError(self.line, TOO_LARGE)
        self.line += self.text.count("\n", self.position, end)
        self.position = end
        if not self._at_eof and len(self.text) - end <= MAX_ROW_CHARACTERS + 100:
            self._refill()
            return self.skip_space(0)
        return self.text[end : end + 1]

    def _refill(self) -> None:
        newline = self.text.rfind("\n", 0, self.position)
        self.start_column = self.start_column + self.position if newline < 0 else self.position - newline - 1
        rest = self.text[self.position :]
        wanted = MAX_ROW_CHARACTERS + BLOCK_CHARACTERS - len(rest)
        more = self._file.read(wanted)
        check_encoding(more, self.line + rest.count("\n"))
        self.text, self.position, self._at_eof = rest + more, 0, len(more) < wanted


def _unwrap_rows(line: int, wrapper: Row, known_columns: frozenset[str]) -> Iterable[Row] | None:
    """Return the rows inside a JSON object such as `{"data": [...]}`, or None if it is itself a row.

    The layouts of pandas' `to_json`, such as `{column: {index: value}}`, are recognised too.
    """
    values = list(wrapper.values())
    if _all_are(dict, values):
        if all(map(str.isdigit, wrapper)):  # {index: {column: value}}
            return values
        index = values[0].keys()  # {column: {index: value}}
        if all(value.keys() == index for value in values) and not index & {"role", "from", "messages"}:
            return ({name: column[key] for name, column in wrapper.items()} for key in index)
    columns, data = wrapper.get("columns"), wrapper.get("data")  # pandas' orient="split"
    if isinstance(columns, list) and isinstance(data, list) and set(wrapper) <= {"columns", "data", "index"}:
        if not all(isinstance(row, list) and len(row) == len(columns) for row in data):
            raise RowError(
                line,
                """The file is in pandas' orient="split" format, so each row in its "data" list must be a """
                """list with one value for each name in its "columns" list.""",
            )
        return (dict(zip(map(str, columns), row)) for row in data)
    if known_columns.isdisjoint(map(normalise_name, wrapper)):  # {"data": [row, ...]}
        lists = [name for name, value in wrapper.items() if isinstance(value, list) and _all_are(dict, value)]
        if len(lists) > 1:
            names = format_names(lists)
            raise RowError(line, f"The file holds several lists of rows ({names}). Keep only one.")
        if not lists or wrapper[lists[0]][0].keys() & {"role", "from"}:  # messages are not rows
            return None
        return wrapper[lists[0]]
    if _all_are(list, values) and not any(_all_are(dict, cells) for cells in values):  # {column: [value]}
        if len(set(map(len, values))) > 1:
            raise RowError(line, "The file holds one list per column, but the lists differ in length.")
        return (dict(zip(wrapper, row)) for row in zip(*values))
    return None


def _all_are(kind: type, values: list[Any]) -> bool:
    """Return whether the list is not empty and holds only values of this type."""
    return bool(values) and all(isinstance(value, kind) for value in values)
