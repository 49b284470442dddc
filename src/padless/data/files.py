"""Local files as sources. Text formats go through `json` and `csv`, which retype nothing."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

from padless.config import DataConfig
from padless.data.arrow import parquet_rows, saved_source
from padless.data.columns import known_names
from padless.data.rows import (
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    Row,
    RowError,
    Rows,
    Source,
    Written,
    digest_files,
)
from padless.data.tables import table_rows
from padless.errors import UserError

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_DECODER = json.JSONDecoder(parse_float=Written)
_SPACE = re.compile(r"\s*")


def file_source(name: str, data: DataConfig, split: str | None) -> Source:
    """`split` picks from a folder that holds several."""
    path = Path(name).expanduser()
    if path.is_dir():
        return saved_source(path, split)
    if not path.is_file():
        raise UserError(f"There is no file {path.absolute()}.")
    zipped = path.suffix.lower() == ".gz"
    suffix = (path.with_suffix("") if zipped else path).suffix.lower()
    if suffix not in FORMATS:
        raise UserError(f"{name}: the name must end in one of {', '.join(FORMATS)}, with or without .gz.")
    opener: Any = gzip.open if zipped else open

    def read() -> Rows:
        try:
            if suffix == ".parquet":
                with opener(path, "rb") as file:
                    yield from parquet_rows(file, name)
                return
            # Undecodable bytes are let through so that `_lines` can say where they are.
            with opener(path, "rt", encoding=data.encoding, errors="surrogateescape") as file:
                if suffix in (".csv", ".tsv"):
                    yield from table_rows(_lines(file), "," if suffix == ".csv" else "\t", known_names(data))
                else:
                    yield from _json_rows(file, by_line=suffix != ".json")
        except (OSError, EOFError, UnicodeError, zlib.error) as error:
            raise UserError(f"Cannot read {name}: {error}") from error

    try:
        digest = digest_files([path])
    except OSError as error:
        raise UserError(f"Cannot read {name}: {error.strerror}.") from error
    return Source(name, digest + suffix, read, "row" if suffix == ".parquet" else "line")


def _check_decoded(text: str, number: int) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RowError(
            number + text.count("\n", 0, error.start),
            "The text is in another encoding. Save it as UTF-8, or set data.encoding (cp1252, utf-16, ...).",
        ) from None


def _lines(file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise RowError(number, TOO_LARGE)
        _check_decoded(line, number)
        yield line.removeprefix("\ufeff")  # on any line, since files get concatenated


def _json_rows(file: IO[str], by_line: bool) -> Rows:
    """An array, or one object a line, whichever the file is called."""
    start = file.read(4096).lstrip("\ufeff \t\n")
    file.seek(0)
    if re.match(r"\[\s*[{\]]" if by_line else r"\[|\{\s*\n", start):
        yield from _json_document(file.read().removeprefix("\ufeff"))
        return
    for number, line in enumerate(_lines(file), 1):
        if line := line.strip():
            row, end = _json_object(line, 0, number)
            if end < len(line):
                raise RowError(number, f"There is more after the JSON object, at character {end + 1}.")
            yield number, row


def _json_object(text: str, start: int, number: int) -> tuple[Row, int]:
    try:
        row, end = _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        line = number + text.count("\n", start, error.pos)
        raise RowError(line, f"Not valid JSON: {error.msg} (character {error.colno}).") from None
    except (ValueError, RecursionError):
        raise RowError(number, "The JSON is nested too deeply or holds too long a number.") from None
    if not isinstance(row, dict):
        raise RowError(number, 'A row must be a JSON object, such as {"prompt": ...}.')
    if end - start > MAX_ROW_CHARACTERS:
        raise RowError(number, TOO_LARGE)
    return row, end


def _json_document(text: str) -> Rows:
    """An array's objects, or indented objects end to end, one at a time so that each has a line number."""
    _check_decoded(text, 1)

    def skip(position: int) -> int:
        return _SPACE.match(text, position).end()  # type: ignore[union-attr]

    position, counted, number = skip(0), 0, 1
    array = text.startswith("[", position)
    position = skip(position + array)
    while position < len(text) and text[position] != "]":
        number, counted = number + text.count("\n", counted, position), position
        row, end = _json_object(text, position, number)
        yield number, row
        position = skip(end)
        if text.startswith(",", position):
            position = skip(position + 1)
    if text[position:].strip() != "]" * array:
        raise RowError(text.count("\n", 0, position) + 1, "The file must end with the `]` of its one array.")
