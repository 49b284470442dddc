"""What every source of data gives: numbered rows, with values as they were written."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import IO, Any

from padless.errors import UserError

MAX_ROW_CHARACTERS = 8_000_000
MAX_MESSAGES = 1_000
MAX_COLUMNS = 1_000
TOO_LARGE = f"The row is over the limit of {MAX_ROW_CHARACTERS:,} characters."

Row = dict[str, Any]
Place = Any  # a number, or text that starts with one, such as "3 of b.jsonl"
Rows = Iterator[tuple[Place, Row]]


@dataclass(frozen=True)
class Source:
    name: str
    digest: str  # of the content
    read: Callable[[], Rows]
    unit: str = "line"  # what the rows' numbers count, from 1


class RowError(UserError):
    """A mistake at a place in a source. Whoever knows the source's name adds it."""

    def __init__(self, number: Place, message: object) -> None:
        super().__init__(str(message))
        self.number = number


class Unusable(Exception):
    """A well-formed row with nothing to train on. It is dropped and counted under this reason."""


class Written(float):
    """A JSON number that prints as it was written: `1.50`, not `1.5`."""

    text: str

    def __new__(cls, text: str) -> "Written":
        number = super().__new__(cls, text)
        number.text = str(text)
        return number

    def __str__(self) -> str:
        return self.text


DECODER = json.JSONDecoder(parse_float=Written)


@lru_cache(maxsize=4096)
def plain_name(column: str) -> str:
    """A column's name without its case and spacing: ` Ground Truth` is `ground_truth`."""
    return re.sub(r"[\s_-]+", "_", column.strip().casefold())


def listing(names: Iterable[str], most: int = 12) -> str:
    shown = [name if len(name) <= 40 else name[:40] + "..." for name in names]
    return ", ".join(shown[:most] + ["..."] * (len(shown) > most)) or "none"


def ignoring(ignored: Iterable[str], *names: str) -> str:
    """The override that ignores these names too. It replaces the list, so it repeats what is there."""
    return f"data.ignore_columns=[{','.join(sorted({*ignored, *names}))}]"


def check_decoded(text: str, number: int) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RowError(
            number + text.count("\n", 0, error.start),
            "The text is in another encoding. Save it as UTF-8, or set data.encoding (cp1252, gbk, ...).",
        ) from None


def lines_of(file: IO[str]) -> Iterator[str]:
    """From the file's start."""
    file.seek(0)
    for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise RowError(number, TOO_LARGE)
        check_decoded(line, number)
        yield line.removeprefix("\ufeff")  # on any line, since files get concatenated
