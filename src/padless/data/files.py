"""Open local data: expand `data.path` to files in a fixed order, and read each by its format.

Text formats go through the `json` and `csv` modules and not `datasets`, so that no value changes its type.
"""

import glob
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from padless.chat.fields import format_names
from padless.config import DataConfig
from padless.config.data import as_list
from padless.data.arrow import is_saved_dataset, open_saved_dataset, read_parquet
from padless.data.columns import get_known_names
from padless.data.csv_files import read_csv
from padless.data.json_files import read_json
from padless.data.rows import EncodingError, FractionCallback, NumberedRows, RowError, RowSource
from padless.errors import UserError
from padless.paths import digest_files

CSV_FORMATS = (".csv", ".tsv", ".txt")
FORMATS = (".jsonl", ".ndjson", ".json", *CSV_FORMATS, ".parquet")
_SPLIT_NAME = re.compile(
    r"(?<![a-z])(?:train(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?|dev|eval(?:uation)?)(?![a-z])"
)
_NOT_DATA_PREFIXES = (".", "_", "dataset_info", "README", "LICENSE")
_ROWS_BETWEEN_REPORTS = 64


def open_files(names: Any, data: DataConfig, split: str | None) -> RowSource:
    """Open a path, a glob or a list of them as one dataset. `split` selects a split of a folder."""
    paths = []
    for path in _expand_names(names):
        paths += _find_shards(path, data, split) if path.is_dir() and not is_saved_dataset(path) else [path]
    sources = [
        open_saved_dataset(path, data, split) if path.is_dir() else _open_file(path, data) for path in paths
    ]
    if len(sources) == 1:
        return sources[0]

    def read_one(index: int, on_progress: FractionCallback) -> NumberedRows:
        source = sources[index]
        try:
            for number, row in source.read(lambda fraction: on_progress((index + fraction) / len(sources))):
                yield f"{number} of {source.name}", row
        except RowError as error:
            raise RowError(f"{error.number} of {source.name}", error) from error

    def read(on_progress: FractionCallback) -> NumberedRows:
        for index in range(len(sources)):
            yield from read_one(index, on_progress)

    name = f"{format_names(map(str, as_list(names)), 3)} ({len(sources):,} files)"
    digest = json.dumps([(source.name, source.digest) for source in sources])
    return RowSource(name, digest, read, "/".join(sorted({source.unit for source in sources})))


def has_splits(names: Any) -> bool:
    """Return whether every path is a folder with several splits, such as train and test."""
    return all(
        (path / "dataset_dict.json").is_file()
        or (not is_saved_dataset(path) and len(_group_by_split(path)) > 1)
        for path in _expand_names(names)
    )


def has_csv_files(names: Any) -> bool:
    """Return whether any of the files is a CSV or TSV file, whose values are all strings."""
    paths = list(_expand_names(names))
    splits = [files for path in paths if path.is_dir() for files in _group_by_split(path).values()]
    return any(_get_format(file) in CSV_FORMATS for files in (paths, *splits) for file in files)


def _open_file(path: Path, data: DataConfig) -> RowSource:
    suffix = _get_format(path)
    if suffix not in FORMATS:
        raise UserError(f"{path}: the name must end in one of {', '.join(FORMATS)}, with or without .gz.")

    def read(on_progress: FractionCallback) -> NumberedRows:
        try:
            with path.open("rb") as raw:
                file: Any = gzip.GzipFile(fileobj=raw) if path.suffix.lower() == ".gz" else raw
                if suffix == ".parquet":
                    yield from read_parquet(file, str(path), on_progress)
                    return
                size = max(path.stat().st_size, 1)
                encoding = json.detect_encoding(file.peek(4)) if data.encoding == "utf-8" else data.encoding
                # Undecodable bytes are let through so that the reader can say which line has them.
                with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
                    if suffix in CSV_FORMATS:
                        rows = read_csv(text, suffix, data)
                    else:
                        rows = read_json(text, get_known_names(data))
                    for count, numbered_row in enumerate(rows):
                        if count % _ROWS_BETWEEN_REPORTS == 0:
                            on_progress(raw.tell() / size)
                        yield numbered_row
        except EncodingError as error:
            remedy = f"Save it as UTF-8, or set {data.key('encoding')} (cp1252, gbk, ...)."
            raise RowError(error.number, f"{error} {remedy}") from None
        except (OSError, EOFError, UnicodeError, zlib.error) as error:
            raise UserError(f"Cannot read {path}: {error}") from error

    try:
        digest = digest_files([path])
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    return RowSource(str(path), digest + suffix, read, "row" if suffix == ".parquet" else "line")


def _get_format(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _expand_names(names: Any) -> Iterator[Path]:
    """Yield the paths that a path, a glob or a list of them stands for."""
    for name in as_list(names):
        path = Path(str(name)).expanduser()
        if path.exists():
            yield path
            continue
        matches = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207  (may be absolute)
        if not matches:
            raise UserError(f"There is no file {path.absolute()}.")
        # `**` matches folders as well as the files in them. Drop those folders, or files would be read twice.
        parents = {parent for match in matches for parent in match.parents}
        yield from sorted(set(matches) - parents, key=_natural_sort_key)


def _natural_sort_key(path: Path) -> tuple[list[Any], str]:
    """Return a key that sorts `part-2` before `part-10`."""
    pieces = re.split(r"([0-9]+)", str(path))
    return [int(piece) if n % 2 else piece for n, piece in enumerate(pieces)], str(path)


def _group_by_split(folder: Path) -> dict[str, list[Path]]:
    """Group a folder's data files by the split name, such as `train` or `test`, in their paths."""
    splits: dict[str, list[Path]] = {}
    for path in sorted(folder.rglob("*"), key=_natural_sort_key):
        relative = path.relative_to(folder)
        is_skipped = any(part.startswith(_NOT_DATA_PREFIXES) for part in relative.parts)
        if _get_format(path) in FORMATS and path.is_file() and not is_skipped:
            names = _SPLIT_NAME.findall(str(relative).lower())
            splits.setdefault(names[-1] if names else "(unnamed)", []).append(path)
    return splits


def _find_shards(folder: Path, data: DataConfig, split: str | None) -> list[Path]:
    """Return a folder's files for one split. Raise if it is unclear which files are meant."""
    splits = _group_by_split(folder)
    if not splits:
        raise UserError(f"{folder} holds no file that ends in {', '.join(FORMATS)}.")
    is_named = split in splits and "(unnamed)" not in splits
    if not is_named and (len(splits) > 1 or split not in (None, "train")):
        raise UserError(
            f"{folder} has the splits {format_names(splits)}. Set {data.key('split')} or "
            f"{data.key('eval_split')} to one of them, or give the files as a glob or a list."
        )
    files = splits.get(split or "") or next(iter(splits.values()))
    one_of_each = {(path.parent, _get_format(path)): str(path.relative_to(folder)) for path in files}
    if len(one_of_each) > 1:
        raise UserError(
            f"{folder} holds files of several formats or folders ({format_names(one_of_each.values(), 4)}). "
            "Give those that you mean as a glob or a list."
        )
    return files
