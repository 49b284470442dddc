"""What every source of data gives: numbered rows, with values as they were written."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

from padless.chat.fields import VerbatimFloat
from padless.errors import UserError

MAX_ROW_CHARACTERS = 8_000_000
MAX_COLUMNS = 1_000
TOO_LARGE = f"The row is over the limit of {MAX_ROW_CHARACTERS:,} characters."

Row = dict[str, Any]
RowNumber = Any  # a number, or text that starts with one, such as "3 of b.jsonl"
NumberedRows = Iterator[tuple[RowNumber, Row]]


@dataclass(frozen=True)
class RowSource:
    name: str
    digest: str  # of the content
    read: Callable[[], NumberedRows]
    unit: str = "line"  # what the rows' numbers count, from 1


class RowError(UserError):
    """A mistake at a place in a source. Whoever knows the source's name adds it."""

    def __init__(self, number: RowNumber, message: object) -> None:
        super().__init__(str(message))
        self.number = number


JSON_DECODER = json.JSONDecoder(parse_float=VerbatimFloat)


def check_encoding(text: str, number: int) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RowError(
            number + text.count("\n", 0, error.start),
            "The text is in another encoding. Save it as UTF-8, or set data.encoding (cp1252, gbk, ...).",
        ) from None


def read_lines(file: IO[str]) -> Iterator[str]:
    """From the file's start."""
    file.seek(0)
    for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise RowError(number, TOO_LARGE)
        check_encoding(line, number)
        yield line.removeprefix("\ufeff")  # on any line, since files get concatenated
