"""The interface of every dataset reader: a stream of numbered rows, with values exactly as in the file."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any

from padless.chat.fields import VerbatimFloat
from padless.errors import UserError

MAX_ROW_CHARACTERS = 8_000_000
MAX_COLUMNS = 1_000
TOO_LARGE = f"The row is over the limit of {MAX_ROW_CHARACTERS:,} characters."
JSON_DECODER = json.JSONDecoder(parse_float=VerbatimFloat)

_HERE = Path()

Row = dict[str, Any]
RowNumber = Any  # a number from 1, or text that starts with one, such as "3 of b.jsonl"
NumberedRows = Iterator[tuple[RowNumber, Row]]
FractionCallback = Callable[[float], None]  # takes the fraction of a source that has been read


class RowError(UserError):
    """An error in one row. `RowSource.locate` adds the dataset's name and the row's number to the message."""

    def __init__(self, number: RowNumber, message: object) -> None:
        super().__init__(str(message))
        self.number = number


class EncodingError(RowError):
    """Raised for a line with bytes that the file's encoding cannot decode."""


@dataclass(frozen=True)
class RowSource:
    """A dataset whose raw rows can be read repeatedly: local files, a Hub split or generated toy data."""

    name: str
    digest: str  # with the content of `files`, identifies the rows in the tokenisation cache's key
    reader: Callable[[FractionCallback], NumberedRows]
    unit: str = "line"  # what the row numbers count
    files: tuple[Path, ...] = ()  # the local files that hold the rows
    notes: tuple[str, ...] = ()  # for the run's summary
    folders: dict[str, Path] = field(default_factory=dict)  # of each data file, by its name in row numbers

    def find_folder(self, number: RowNumber) -> Path:
        """Return the folder that a row's relative paths start from: its file's, or the working folder."""
        return self.folders.get(number.partition(" of ")[2] if isinstance(number, str) else "", _HERE)

    def read(self, on_progress: FractionCallback = lambda fraction: None) -> NumberedRows:
        return self.reader(on_progress)

    def locate(self, error: RowError) -> UserError:
        """Return the error with the dataset's name and the row's number before its message."""
        return UserError(f"{self.name}, {self.unit} {error.number}: {error}")


def check_encoding(text: str, first_line: int) -> None:
    """Raise if `text`, which was decoded with `surrogateescape`, had bytes that could not be decoded."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line = first_line + text.count("\n", 0, error.start)
        raise EncodingError(
            line, "The text is not valid in the expected encoding (UTF-8 by default)."
        ) from None


def read_lines(file: IO[str]) -> Iterator[str]:
    """Yield a file's lines from its start, checking the length and the encoding of each."""
    file.seek(0)
    for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise RowError(number, TOO_LARGE)
        check_encoding(line, number)
        yield line.removeprefix("\ufeff")  # concatenated files may have a byte-order mark on any line
