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
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from padless.chat.fields import format_names
from padless.config import DataConfig
from padless.config.data import as_list
from padless.data.arrow import is_saved_dataset, open_saved_dataset, read_parquet
from padless.data.columns import get_configured_names, get_known_names
from padless.data.csv_files import HEAD_LINES, looks_like_table, read_csv
from padless.data.documents import BLOCK_CHARACTERS, read_document
from padless.data.json_files import read_json
from padless.data.rows import EncodingError, FractionCallback, NumberedRows, Row, RowError, RowSource
from padless.data.unused_columns import IMAGE_SUFFIX
from padless.errors import UserError
from padless.paths import cache_folder

CSV_FORMATS = (".csv", ".tsv", ".txt")
FORMATS = (".jsonl", ".ndjson", ".json", *CSV_FORMATS, ".parquet")
_SPLIT_NAME = re.compile(
    r"(?<![a-z])(?:train(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?|dev|eval(?:uation)?)(?![a-z])"
)
_JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*"[^"\n]*"\s*:')
_NOT_DATA_PREFIXES = (".", "_", "dataset_info", "README", "LICENSE")
_UNNAMED = "(unnamed)"
_ROWS_BETWEEN_REPORTS = 64
_FILES_FOR_TXT_FORMAT = 20


def open_files(names: Any, data: DataConfig, split: str | None) -> RowSource:
    """Open a path, a glob or a list of them as one dataset. `split` selects a split of a folder."""
    paths, notes = [], []
    for path in _expand_names(names):
        if path.is_dir() and not is_saved_dataset(path):
            shards, folder_notes = _find_shards(path, data, split)
            paths += shards
            notes += folder_notes
        else:
            paths.append(path)
    is_corpus = _is_corpus([path for path in paths if _get_format(path) == ".txt" and path.is_file()], data)
    sources = [
        open_saved_dataset(path, data, split) if path.is_dir() else _open_file(path, data, is_corpus)
        for path in paths
    ]
    folders = [_find_image_folder(path, data) for path in paths]
    if not is_corpus and data.txt_format == "auto" and any(_get_format(path) == ".txt" for path in paths):
        notes.append(f"read as a table. If it is raw text, set {data.key('txt_format')}=text")
    if len(sources) == 1:
        return replace(sources[0], notes=tuple(notes), folders={"": folders[0]})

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
    unit = "/".join(sorted({source.unit for source in sources}))
    files = tuple(file for source in sources for file in source.files)
    by_name = {source.name: folder for source, folder in zip(sources, folders)}
    return RowSource(name, digest, read, unit, files, tuple(notes), by_name)


def has_splits(names: Any, data: DataConfig) -> bool:
    """Return whether every path is a folder with several splits, such as train and test."""
    return all(
        (path / "dataset_dict.json").is_file()
        or (not is_saved_dataset(path) and len(_group_by_split(path, data)) > 1)
        for path in _expand_names(names)
    )


def has_csv_files(names: Any, data: DataConfig) -> bool:
    """Return whether any of the files is a CSV or TSV file, whose values are all strings."""
    paths = list(_expand_names(names))
    splits = [files for path in paths if path.is_dir() for files in _group_by_split(path, data).values()]
    return any(_get_format(file) in CSV_FORMATS for files in (paths, *splits) for file in files)


def _find_image_folder(path: Path, data: DataConfig) -> Path:
    """Return the folder that relative paths in a data file, or in a `save_to_disk` folder, start from."""
    if data.image_folder:
        return Path(data.image_folder).expanduser().absolute()
    if path.absolute().is_relative_to(
        cache_folder("python").absolute()
    ):  # a dataset given to `padless.train`
        return Path.cwd()
    return path.absolute() if path.is_dir() else path.absolute().parent


def _open_file(path: Path, data: DataConfig, is_corpus: bool) -> RowSource:
    suffix = _get_format(path)
    if suffix not in FORMATS:
        raise UserError(f"{path}: the name must end in one of {', '.join(FORMATS)}, with or without .gz.")

    is_document = is_corpus and suffix == ".txt"

    def read_text(text: IO[str]) -> NumberedRows:
        if is_document:
            return read_document(text)
        return (
            read_csv(text, suffix, data) if suffix in CSV_FORMATS else read_json(text, get_known_names(data))
        )

    def read(on_progress: FractionCallback) -> NumberedRows:
        with _open_bytes(path) as (raw, file):
            if suffix == ".parquet":
                yield from read_parquet(file, str(path), on_progress)
                return
            size = max(path.stat().st_size, 1)
            try:
                with _decode(file, data) as text:
                    for count, numbered_row in enumerate(read_text(text)):
                        if count % _ROWS_BETWEEN_REPORTS == 0:
                            on_progress(raw.tell() / size)
                        yield numbered_row
            except EncodingError as error:
                remedy = f"Save it as UTF-8, or set {data.key('encoding')} (cp1252, gbk, ...)."
                raise RowError(error.number, f"{error} {remedy}") from None

    def read_metadata(on_progress: FractionCallback) -> NumberedRows:
        return ((number, _name_image_column(row, data)) for number, row in read(on_progress))

    unit = "row" if suffix == ".parquet" else "line"
    if path.stem == "metadata" and not is_document:
        return RowSource(str(path), path.name, read_metadata, unit, (path,))
    return RowSource(str(path), "document" if is_document else suffix, read, unit, (path,))


def _name_image_column(row: Row, data: DataConfig) -> Row:
    """Rename the `file_name` of an `imagefolder`'s metadata to `image`, as `datasets` does."""
    for old, new in ("file_name", "image"), ("file_names", "images"):
        is_free = new not in row and old not in (*data.ignore_columns, *get_configured_names(data))
        if is_free and IMAGE_SUFFIX.search(str(row.get(old))):
            row[new] = row.pop(old)
    return row


@contextmanager
def _open_bytes(path: Path) -> Iterator[tuple[IO[bytes], Any]]:
    """Yield the open file, and its content, which for a `.gz` file is decompressed."""
    try:
        with path.open("rb") as raw:
            yield raw, gzip.GzipFile(fileobj=raw) if path.suffix.lower() == ".gz" else raw
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {error}") from error


def _decode(file: Any, data: DataConfig) -> IO[str]:
    encoding = json.detect_encoding(file.peek(4)) if data.encoding == "utf-8" else data.encoding
    # Undecodable bytes are let through so that the reader can say which line has them.
    return io.TextIOWrapper(file, encoding, errors="surrogateescape")


def _is_corpus(txt_files: list[Path], data: DataConfig) -> bool:
    """Return whether a dataset's `.txt` files are documents, and not tables.

    Most of the first few decide for all, since a document may begin with a word such as "Question".
    """
    if data.txt_format != "auto":
        return data.txt_format == "text"
    are_tables, json_files = [], []
    for path in txt_files[:_FILES_FOR_TXT_FORMAT]:
        with _open_bytes(path) as (_, file), _decode(file, data) as text:
            head = [text.readline(BLOCK_CHARACTERS).removeprefix("\ufeff") for _ in range(HEAD_LINES)]
        if any(map(str.strip, head)):
            are_tables.append(looks_like_table(head, data))
            json_files += [path] if _JSON_START.match("".join(head)) else []
    if 2 * len(json_files) > len(are_tables):
        raise UserError(
            f"{json_files[0]} holds JSON. To read its rows, rename it to end in .jsonl. To train on it as "
            f"raw text, set {data.key('txt_format')}=text."
        )
    return 2 * sum(are_tables) <= len(are_tables)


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


def _list_files(folder: Path) -> list[Path]:
    """Return the visible files and links in a folder and its subfolders, relative to the folder."""
    files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_symlink() or path.is_file())
    visible = (path for path in files if not any(part.startswith(".") for part in path.parts))
    return sorted(visible, key=_natural_sort_key)


def _group_by_split(folder: Path, data: DataConfig) -> dict[str, list[Path]]:
    """Group a folder's data files by the split name, such as `train` or `test`, in their paths."""
    files = [
        path
        for path in _list_files(folder)
        if _get_format(path) in FORMATS
        and (folder / path).is_file()
        and not any(part.startswith(_NOT_DATA_PREFIXES) for part in path.parts)
    ]
    names = {path: _SPLIT_NAME.findall(str(path).lower()) for path in files}
    if documents := _find_documents(folder, files, data):
        names = {path: names[path] for path in documents}
        if not all(names.values()):  # then `how_to_train_a_dog.txt` is only a title, but `test/` is a split
            words = {path: re.split(r"[-_\d]*[./]", path.as_posix().lower()) for path in names}
            names = {path: list(filter(_SPLIT_NAME.fullmatch, words[path])) for path in names}
    splits: dict[str, list[Path]] = {}
    for path, found in names.items():
        splits.setdefault(found[-1] if found else _UNNAMED, []).append(folder / path)
    return splits


def _find_documents(folder: Path, files: list[Path], data: DataConfig) -> list[Path]:
    """Return the `.txt` files among a folder's data files if they are a corpus, and most of its bytes."""
    sizes = {path: (folder / path).stat().st_size for path in files}
    txt_files = [path for path in files if _get_format(path) == ".txt"]
    are_most = data.txt_format == "text" or 2 * sum(sizes[path] for path in txt_files) >= sum(sizes.values())
    return txt_files if are_most and _is_corpus([folder / path for path in txt_files], data) else []


def _find_shards(folder: Path, data: DataConfig, split: str | None) -> tuple[list[Path], list[str]]:
    """Return a folder's files for one split, and notes on them. Raise if it is unclear which are meant."""
    splits = _group_by_split(folder, data)
    if not splits:
        raise UserError(f"{folder} holds no file that ends in {', '.join(FORMATS)}.")
    is_named = split in splits and _UNNAMED not in splits
    if not is_named and (len(splits) > 1 or split not in (None, "train")):
        raise UserError(
            f"{folder} has the splits {format_names(splits)}. Set {data.key('split')} or "
            f"{data.key('eval_split')} to one of them, or give the files as a glob or a list."
        )
    files = splits.get(split or "") or next(iter(splits.values()))
    if all(_get_format(path) == ".txt" for path in files) and _is_corpus(files, data):
        documents = {path for paths in splits.values() for path in paths}
        others = [str(path) for path in _list_files(folder) if folder / path not in documents]
        return files, [
            f"{len(others):,} other files are not read: {format_names(others, 4)}"
        ] if others else []
    one_of_each = {(path.parent, _get_format(path)): str(path.relative_to(folder)) for path in files}
    if len(one_of_each) > 1:
        raise UserError(
            f"{folder} holds files of several formats or folders ({format_names(one_of_each.values(), 4)}). "
            "Give those that you mean as a glob or a list."
        )
    return files, []
