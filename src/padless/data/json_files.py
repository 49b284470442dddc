"""JSON files, a row at a time: an object a line, an array, or indented objects, whatever the file's name."""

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
NOT_AN_OBJECT = 'A row must be a JSON object, such as {"prompt": ...}.'
_SPACE = re.compile(r"[\s\ufeff]*")


def read_json(file: IO[str], known: frozenset[str]) -> NumberedRows:
    """`known` column names tell a row from an object that holds all the rows."""
    start = file.read(BLOCK_CHARACTERS).lstrip("\ufeff \t\n")
    is_array, (line, newline, _) = start.startswith("["), start.partition("\n")
    rows = _stream(file) if is_array or (newline and _is_unfinished(line)) else _read_json_lines(file)
    try:
        first = list(islice(rows, 2))
    except RowError as error:
        if str(error) != TOO_LARGE or is_array or error.number > 1:
            raise
        advice = (
            "If this object holds all the rows, save them one a line (pandas: orient='records', lines=True)."
        )
        raise RowError(error.number, f"{TOO_LARGE} {advice}") from None
    if len(first) == 1 and not is_array and (inner := _unwrap_rows(*first[0], known)) is not None:
        yield from ((f"{first[0][0]}, row {number}", row) for number, row in enumerate(inner, 1))
    else:
        yield from chain(first, rows)


def _is_unfinished(line: str) -> bool:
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


def _decode_row(text: str, start: int, number: int, column: int = 0) -> tuple[Row, int]:
    """The row at `start`, which is on line `number`, and its end. `text` begins `column` into a line."""
    try:
        row, end = JSON_DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        reached = len(text) if error.msg.startswith("Unterminated") else error.pos
        if reached - start > MAX_ROW_CHARACTERS:
            raise RowError(number, TOO_LARGE) from None
        line, character = (
            number + text.count("\n", start, error.pos),
            error.colno + column * (error.lineno == 1),
        )
        raise RowError(line, f"Not valid JSON: {error.msg} (character {character}).") from None
    except (ValueError, RecursionError):
        raise RowError(number, "The JSON is nested too deeply or holds too long a number.") from None
    if not isinstance(row, dict):
        raise RowError(number, NOT_AN_OBJECT)
    if end - start > MAX_ROW_CHARACTERS:
        raise RowError(number, TOO_LARGE)
    return row, end


class _Window:
    """A file's text from some position on: always more than the largest row, and never much more."""

    def __init__(self, file: IO[str]) -> None:
        file.seek(0)
        self.file, self.ended = file, False
        self.text, self.position = "", 0
        self.line, self.column = 1, 0  # of the position, and of the text's start
        self._fill()

    def move(self, position: int) -> str:
        """Go to the first character from `position` on that is no space, and return it."""
        end = _SPACE.match(self.text, position).end()  # type: ignore[union-attr]
        if end - position > MAX_ROW_CHARACTERS:
            raise RowError(self.line, TOO_LARGE)
        self.line += self.text.count("\n", self.position, end)
        self.position = end
        if not self.ended and len(self.text) - end <= MAX_ROW_CHARACTERS + 100:
            self._fill()
            return self.move(0)
        return self.text[end : end + 1]

    def _fill(self) -> None:
        newline = self.text.rfind("\n", 0, self.position)
        self.column = self.position - newline - 1 + self.column * (newline < 0)
        rest = self.text[self.position :]
        wanted = MAX_ROW_CHARACTERS + BLOCK_CHARACTERS - len(rest)
        more = self.file.read(wanted)
        check_encoding(more, self.line + rest.count("\n"))
        self.text, self.position, self.ended = rest + more, 0, len(more) < wanted


def _stream(file: IO[str]) -> NumberedRows:
    """An array's objects, or indented objects end to end."""
    window = _Window(file)
    is_array = window.move(0) == "["
    following = window.move(window.position + is_array)
    while following not in ("", "]"):
        row, end = _decode_row(window.text, window.position, window.line, window.column)
        yield window.line, row
        if (following := window.move(end)) == ",":
            following = window.move(window.position + 1)
    if following != "]" * is_array or (following and window.move(window.position + 1)):
        raise RowError(window.line, "The file must end with the `]` of its one array.")


def _unwrap_rows(number: int, whole: Row, known: frozenset[str]) -> Iterable[Row] | None:
    """The rows of a file that is one object, as pandas and web services write them. None if it is a row."""
    values = list(whole.values())
    if _all_are(dict, values):
        if all(map(str.isdigit, whole)):  # row -> column -> value
            return values
        index = values[0].keys()
        if all(value.keys() == index for value in values) and not index & {"role", "from", "messages"}:
            return ({name: column[key] for name, column in whole.items()} for key in index)
    if whole.keys() - {"index"} == {"columns", "data"} and _all_are(list, [whole["columns"], whole["data"]]):
        if not all(isinstance(row, list) and len(row) == len(whole["columns"]) for row in whole["data"]):
            raise RowError(number, "Each row of `data` must have a value for each of `columns`.")
        return (dict(zip(map(str, whole["columns"]), row)) for row in whole["data"])
    if known.isdisjoint(map(normalise_name, whole)):
        lists = [name for name, value in whole.items() if isinstance(value, list) and _all_are(dict, value)]
        if len(lists) > 1:
            raise RowError(
                number, f"The file holds several lists of rows ({format_names(lists)}). Save one alone."
            )
        return whole[lists[0]] if lists and not whole[lists[0]][0].keys() & {"role", "from"} else None
    if _all_are(list, values) and not any(_all_are(dict, value) for value in values):  # column -> values
        if len(set(map(len, values))) > 1:
            raise RowError(number, "The file holds a list for each column, and they differ in length.")
        return (dict(zip(whole, row)) for row in zip(*values))
    return None


def _all_are(kind: type, values: list[Any]) -> bool:
    return bool(values) and all(isinstance(value, kind) for value in values)
