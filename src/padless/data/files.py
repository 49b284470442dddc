"""Local files as sources. Text formats go through `json` and `csv`, which retype nothing."""

import gzip
import io
import json
import zlib
from pathlib import Path
from typing import Any

from padless.config import DataConfig
from padless.config.data import as_list
from padless.data.arrow import parquet_rows, saved_source
from padless.data.columns import known_names
from padless.data.json_rows import json_rows
from padless.data.paths import FORMATS, find_files, format_of
from padless.data.rows import RowError, Rows, Source, listing
from padless.data.tables import table_rows
from padless.errors import UserError
from padless.paths import digest_files


def file_source(names: Any, data: DataConfig, split: str | None) -> Source:
    """`split` picks from a folder that holds several."""
    sources = [
        saved_source(path, split) if path.is_dir() else _file(path, data) for path in find_files(names, split)
    ]
    if len(sources) == 1:
        return sources[0]

    def read() -> Rows:
        for source in sources:
            try:
                for number, row in source.read():
                    yield f"{number} of {source.name}", row
            except RowError as error:
                raise RowError(f"{error.number} of {source.name}", error) from error

    name = f"{listing(map(str, as_list(names)), 3)} ({len(sources):,} files)"
    digest = json.dumps([(source.name, source.digest) for source in sources])
    return Source(name, digest, read, "/".join(sorted({source.unit for source in sources})))


def _file(path: Path, data: DataConfig) -> Source:
    suffix = format_of(path)
    if suffix not in FORMATS:
        raise UserError(f"{path}: the name must end in one of {', '.join(FORMATS)}, with or without .gz.")
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open

    def read() -> Rows:
        try:
            with opener(path, "rb") as file:
                if suffix == ".parquet":
                    yield from parquet_rows(file, str(path))
                    return
                unicode = data.encoding == "utf-8"
                encoding = json.detect_encoding(file.peek(4)) if unicode else data.encoding
                # Undecodable bytes are let through so that the reader can say where they are.
                with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
                    if suffix in (".csv", ".tsv", ".txt"):
                        yield from table_rows(text, suffix, data)
                    else:
                        yield from json_rows(text, known_names(data))
        except (OSError, EOFError, UnicodeError, zlib.error) as error:
            raise UserError(f"Cannot read {path}: {error}") from error

    try:
        digest = digest_files([path])
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    return Source(str(path), digest + suffix, read, "row" if suffix == ".parquet" else "line")
