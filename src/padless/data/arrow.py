"""Read rows from Arrow tables: Parquet files, folders written by `save_to_disk`, and datasets on the Hub."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import IO, Any

from padless.chat.fields import format_names
from padless.config import DataConfig
from padless.data.rows import JSON_DECODER, FractionCallback, NumberedRows, Row, RowSource
from padless.errors import UserError, first_line
from padless.images.decode import MAX_IMAGE_BYTES
from padless.model.patches import disable_dataset_download_counts

BATCH_ROWS = 1024
BATCH_ROWS_WITH_FILES = 16  # for a table with bytes, in which a row may have megabytes of images
_ARCHIVES = ("zip://", "tar://")
_TOOL_FIELDS = ("tools", "functions", "arguments")  # a template prints these as JSON, null values included


def read_parquet(file: IO[bytes], name: str, on_progress: FractionCallback) -> NumberedRows:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        parquet = pq.ParquetFile(file)
        if (batch_rows := _choose_batch_rows(parquet.schema_arrow)) < BATCH_ROWS:
            parquet = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)  # not a row group at once
        yield from _iter_rows(parquet.iter_batches(batch_rows), parquet.metadata.num_rows, on_progress)
    except pa.ArrowException as error:
        raise UserError(f"Cannot read {name} as Parquet: {first_line(error)}") from error


def is_saved_dataset(folder: Path) -> bool:
    """Return whether the folder was written by `save_to_disk` of `datasets`."""
    return any((folder / name).is_file() for name in ("state.json", "dataset_dict.json"))


def open_saved_dataset(folder: Path, data: DataConfig, split: str | None) -> RowSource:
    """Open a folder written by `save_to_disk`. `split` is used only if the folder holds a `DatasetDict`."""
    try:
        dataset = _import_datasets().load_from_disk(str(folder), keep_in_memory=False)
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"Cannot read {folder}: {first_line(error)}") from error
    if not isinstance(dataset, dict):
        return _wrap_dataset(str(folder), dataset, "")
    if split not in dataset:
        raise UserError(
            f"{folder} has the splits {format_names(dataset)}. Set {data.key('split')} or "
            f"{data.key('eval_split')} to one of them."
        )
    return _wrap_dataset(f"{folder} ({split})", dataset[split], "")


def open_hub_dataset(data: DataConfig, split: str) -> RowSource:
    """Download a split of a dataset on the Hub or, with `data.streaming`, fetch its rows as they are read."""
    datasets, name = _import_datasets(), f"{data.name} ({split})"
    if data.streaming and not split.replace(".", "_").isidentifier():
        raise UserError(f"With {data.key('streaming')}, a split is a name such as train, not {split}.")
    local_folder = data.name if data.name and Path(data.name).is_dir() else ""
    folders = {"": Path(data.image_folder or local_folder).expanduser().absolute()}
    with _explain_hub_errors(data, split):
        if not data.streaming:
            dataset = datasets.load_dataset(
                data.name, data.subset, split=split, revision=data.revision, keep_in_memory=False
            )
            return replace(_wrap_dataset(name, dataset, split), folders=folders)
        builder = datasets.load_dataset_builder(data.name, data.subset, revision=data.revision)
        stream = builder.as_streaming_dataset(split).with_format("arrow")

    def read(on_progress: FractionCallback) -> NumberedRows:
        with _explain_hub_errors(data, split):
            yield from _iter_rows(
                stream.iter(_choose_batch_rows(stream.features and stream.features.arrow_schema)),
                None,
                on_progress,
            )

    # The folder that a download would go to is named for the repository's commit and the data files.
    return RowSource(name, f"{builder.cache_dir} {split} streamed", read, "row", folders=folders)


def read_hub_file(image: Any) -> bytes | None:
    """Read an `Image` feature that `datasets` left on the Hub or in an archive. Otherwise return None."""
    path = image.get("path") if isinstance(image, dict) and not image.get("bytes") else None
    if not (isinstance(path, str) and "://" in path):
        return None
    datasets = _import_datasets()
    *archives, file = path.split("::")  # as in zip://1.png::hf://datasets/name/images.zip
    is_on_hub = file.startswith(("hf://", f"{datasets.config.HF_ENDPOINT}/"))
    if not (is_on_hub or file.startswith("/")) or not all(part.startswith(_ARCHIVES) for part in archives):
        return None
    try:
        with datasets.utils.file_utils.xopen(path, "rb") as content:
            return content.read(MAX_IMAGE_BYTES + 1)
    except Exception as error:  # the Hub client and the archives raise different types
        raise UserError(f"Cannot read the image {path[:300]}: {first_line(error)}") from error


@contextmanager
def _explain_hub_errors(data: DataConfig, split: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub client, the file system and the builders raise different types
        raise UserError(
            f"Cannot load the split {split} of {data.name}. Check {data.key('name')}, {data.key('subset')}, "
            f"{data.key('split')} and the connection.\n{' '.join(str(error).split())[:400]}"
        ) from error


def _import_datasets() -> Any:
    import datasets  # takes a second or two

    disable_dataset_download_counts()
    return datasets


def _wrap_dataset(name: str, dataset: Any, split: str) -> RowSource:
    def read(on_progress: FractionCallback) -> NumberedRows:
        tables = dataset.with_format("arrow").iter(_choose_batch_rows(dataset.data.schema))
        return _iter_rows(tables, len(dataset), on_progress)

    # The split is in the cache key because a slice such as `train[:100]` has the same files as `train`.
    return RowSource(name, split, read, "row", tuple(Path(file["filename"]) for file in dataset.cache_files))


def _choose_batch_rows(schema: Any) -> int:
    return BATCH_ROWS_WITH_FILES if schema and "binary" in str(schema.types) else BATCH_ROWS


def _iter_rows(tables: Iterable[Any], num_rows: int | None, on_progress: FractionCallback) -> NumberedRows:
    num_read = 0
    for table in tables:
        on_progress(num_read / num_rows if num_rows else 0)
        rows = _table_to_rows(table)
        yield from enumerate(rows, num_read + 1)
        num_read += len(rows)


def _table_to_rows(table: Any) -> list[Row]:
    names, columns = table.column_names, []
    for name, column in zip(names, table.columns):
        chunks = getattr(column, "chunks", [column])
        columns.append([value for chunk in chunks for value in _restore_values(chunk, name in _TOOL_FIELDS)])
    return [dict(zip(names, values)) for values in zip(*columns)]


def _restore_values(array: Any, in_tool: bool) -> list[Any]:
    """Convert an Arrow array to Python values, without the null dict keys that Arrow added.

    `in_tool` means that the array is part of a tool schema or of a call's arguments, where a null may be
    real.
    """
    import pyarrow as pa

    if isinstance(array.type, pa.JsonType):  # the `Json` feature of `datasets`
        return [_decode_json(text) for text in array.to_pylist()]
    if pa.types.is_struct(array.type):
        return _restore_objects(array, in_tool)
    if pa.types.is_map(array.type) or not array.type.num_fields or not hasattr(array, "value_lengths"):
        return array.to_pylist(maps_as_pydicts="lossy" if array.type.num_fields else None)
    items = iter(_restore_values(array.flatten(), in_tool))
    return [None if size is None else list(islice(items, size)) for size in array.value_lengths().to_pylist()]


def _restore_objects(array: Any, in_tool: bool) -> list[Any]:
    """Convert a struct array to dicts, without the null keys that Arrow adds to give all rows one schema."""
    fields = dict(zip(array.type.names, array.flatten()))
    # If every dict has the same keys, Arrow filled in no nulls, so a null in a tool call is real and is kept.
    has_same_keys = all(f.null_count == array.null_count or f.type == "null" for f in fields.values())
    keep_nulls = in_tool and has_same_keys
    columns = {name: _restore_values(f, in_tool or name in _TOOL_FIELDS) for name, f in fields.items()}
    return [
        {name: column[n] for name, column in columns.items() if keep_nulls or column[n] is not None}
        if valid
        else None
        for n, valid in enumerate(array.is_valid().to_pylist())
    ]


def _decode_json(text: str | None) -> Any:
    try:
        return text and JSON_DECODER.decode(text)
    except (ValueError, RecursionError):  # `datasets` leaves some plain text unencoded
        return text
