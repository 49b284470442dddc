"""Local files as sources. Text formats go through `json` and `csv`, which retype nothing."""

import glob
import gzip
import io
import json
import re
import zlib
from pathlib import Path
from typing import Any

from padless.chat.fields import format_names
from padless.config import DataConfig
from padless.config.data import as_list
from padless.data.arrow import is_saved_dataset, open_saved_dataset, read_parquet
from padless.data.columns import get_known_names
from padless.data.csv_files import read_csv
from padless.data.json_files import read_json
from padless.data.rows import NumberedRows, RowError, RowSource
from padless.errors import UserError
from padless.paths import digest_files


def open_files(names: Any, data: DataConfig, split: str | None) -> RowSource:
    """`split` picks from a folder that holds several."""
    sources = [
        open_saved_dataset(path, split) if path.is_dir() else _open_file(path, data)
        for path in find_files(names, split)
    ]
    if len(sources) == 1:
        return sources[0]

    def read() -> NumberedRows:
        for source in sources:
            try:
                for number, row in source.read():
                    yield f"{number} of {source.name}", row
            except RowError as error:
                raise RowError(f"{error.number} of {source.name}", error) from error

    name = f"{format_names(map(str, as_list(names)), 3)} ({len(sources):,} files)"
    digest = json.dumps([(source.name, source.digest) for source in sources])
    return RowSource(name, digest, read, "/".join(sorted({source.unit for source in sources})))


def _open_file(path: Path, data: DataConfig) -> RowSource:
    suffix = _get_format(path)
    if suffix not in FORMATS:
        raise UserError(f"{path}: the name must end in one of {', '.join(FORMATS)}, with or without .gz.")
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open

    def read() -> NumberedRows:
        try:
            with opener(path, "rb") as file:
                if suffix == ".parquet":
                    yield from read_parquet(file, str(path))
                    return
                unicode = data.encoding == "utf-8"
                encoding = json.detect_encoding(file.peek(4)) if unicode else data.encoding
                # Undecodable bytes are let through so that the reader can say where they are.
                with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
                    if suffix in (".csv", ".tsv", ".txt"):
                        yield from read_csv(text, suffix, data)
                    else:
                        yield from read_json(text, get_known_names(data))
        except (OSError, EOFError, UnicodeError, zlib.error) as error:
            raise UserError(f"Cannot read {path}: {error}") from error

    try:
        digest = digest_files([path])
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    return RowSource(str(path), digest + suffix, read, "row" if suffix == ".parquet" else "line")


# MERGED: The files that `data.path` stands for, in an order that does not depend on the file system.

CSV_FORMATS = (".csv", ".tsv", ".txt")
FORMATS = (".jsonl", ".ndjson", ".json", *CSV_FORMATS, ".parquet")
_SPLIT_NAME = re.compile(
    r"(?<![a-z])(?:train(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?|dev|eval(?:uation)?)(?![a-z])"
)


def _get_format(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def find_files(names: Any, split: str | None) -> list[Path]:
    """Files, and folders that `save_to_disk` wrote. `split` picks from a folder that holds several."""
    found = []
    for name in as_list(names):
        for path in _expand_glob(Path(str(name)).expanduser()):
            found += _find_shards(path, split) if path.is_dir() and not is_saved_dataset(path) else [path]
    return found


def has_splits(names: Any) -> bool:
    return all(
        (path / "dataset_dict.json").is_file()
        or (not is_saved_dataset(path) and len(_group_by_split(path)) > 1)
        for name in as_list(names)
        for path in _expand_glob(Path(str(name)).expanduser())
    )


def has_csv_files(names: Any) -> bool:
    """Whether some of the files are CSV or TSV, whose cells are all text."""
    paths = [path for name in as_list(names) for path in _expand_glob(Path(str(name)).expanduser())]
    inside = [
        file for path in paths if path.is_dir() for files in _group_by_split(path).values() for file in files
    ]
    return any(_get_format(file) in CSV_FORMATS for file in (*paths, *inside))


def _expand_glob(path: Path) -> list[Path]:
    if path.exists():
        return [path]
    matches = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207  (may be absolute)
    if not matches:
        raise UserError(f"There is no file {path.absolute()}.")
    # `**` gives folders as well as what is in them.
    parents = {parent for match in matches for parent in match.parents}
    return sorted(set(matches) - parents, key=_natural_sort_key)


def _natural_sort_key(path: Path) -> tuple[list[Any], str]:
    """`part-2` comes before `part-10`."""
    pieces = re.split(r"([0-9]+)", str(path))
    return [int(piece) if n % 2 else piece for n, piece in enumerate(pieces)], str(path)


def _group_by_split(folder: Path) -> dict[str, list[Path]]:
    """The folder's data files, by the split that their names give."""
    splits: dict[str, list[Path]] = {}
    for path in sorted(folder.rglob("*"), key=_natural_sort_key):
        inner = path.relative_to(folder)
        aside = any(part.startswith((".", "_", "dataset_info", "README", "LICENSE")) for part in inner.parts)
        if _get_format(path) in FORMATS and path.is_file() and not aside:
            named = _SPLIT_NAME.findall(str(inner).lower())
            splits.setdefault(named[-1] if named else "(unnamed)", []).append(path)
    return splits


def _find_shards(folder: Path, split: str | None) -> list[Path]:
    splits = _group_by_split(folder)
    if not splits:
        raise UserError(f"{folder} holds no file that ends in {', '.join(FORMATS)}.")
    chosen = split in splits and "(unnamed)" not in splits
    if not chosen and (len(splits) > 1 or split not in (None, "train")):
        raise UserError(
            f"{folder} has the splits {format_names(splits)}. Set data.split or data.eval_split to a named one, "
            "or give the files as a glob or a list."
        )
    files = splits.get(split or "") or next(iter(splits.values()))
    unlike = {(path.parent, _get_format(path)): str(path.relative_to(folder)) for path in files}
    if len(unlike) > 1:
        raise UserError(
            f"{folder} holds files of several formats or folders ({format_names(unlike.values(), 4)}). "
            "Give those that you mean as a glob or a list."
        )
    return files
