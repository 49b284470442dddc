"""Sources that are Arrow tables: Parquet, folders saved by `datasets`, and the Hub."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import IO, Any

from padless.chat.fields import format_names
from padless.config import DataConfig
from padless.data.rows import JSON_DECODER, NumberedRows, RowSource
from padless.errors import UserError, first_line
from padless.model.patches import disable_dataset_download_counts
from padless.paths import digest_files

BATCH_ROWS = 1024
_TOOL_FIELDS = ("tools", "functions", "arguments")  # fields that a template prints whole


def read_parquet(file: IO[bytes], name: str) -> NumberedRows:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        yield from _iter_rows(pq.ParquetFile(file).iter_batches(BATCH_ROWS))
    except pa.ArrowException as error:
        raise UserError(f"Cannot read {name} as Parquet: {first_line(error)}") from error


def is_saved_dataset(folder: Path) -> bool:
    """Whether `save_to_disk` wrote it."""
    return any((folder / name).is_file() for name in ("state.json", "dataset_dict.json"))


def open_saved_dataset(folder: Path, split: str | None) -> RowSource:
    try:
        dataset = _import_datasets().load_from_disk(str(folder), keep_in_memory=False)
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"Cannot read {folder}: {first_line(error)}") from error
    if not isinstance(dataset, dict):
        return _wrap_dataset(str(folder), dataset, "")
    if split not in dataset:
        raise UserError(
            f"{folder} has the splits {format_names(dataset)}. Set data.split or data.eval_split to one."
        )
    return _wrap_dataset(f"{folder} ({split})", dataset[split], "")


def open_hub_dataset(data: DataConfig, split: str) -> RowSource:
    try:
        dataset = _import_datasets().load_dataset(
            data.name, data.subset, split=split, revision=data.revision, keep_in_memory=False
        )
    except Exception as error:  # the Hub client, the file system and the builders each have their own
        raise UserError(
            f"Cannot load the split {split} of {data.name}. Check data.name, data.subset, data.split and the "
            f"connection.\n{' '.join(str(error).split())[:400]}"
        ) from error
    return _wrap_dataset(f"{data.name} ({split})", dataset, split)


def _import_datasets() -> Any:
    import datasets  # takes a second or two

    disable_dataset_download_counts()
    return datasets


def _wrap_dataset(name: str, dataset: Any, split: str) -> RowSource:
    # A slice such as `train[:100]` lies in the files of its whole split.
    digest = digest_files(Path(file["filename"]) for file in dataset.cache_files) + split
    return RowSource(name, digest, lambda: _iter_rows(dataset.with_format("arrow").iter(BATCH_ROWS)), "row")


def _iter_rows(tables: Iterable[Any]) -> NumberedRows:
    rows = (row for table in tables for row in _table_to_rows(table))
    return enumerate(rows, 1)


def _table_to_rows(table: Any) -> list[dict[str, Any]]:
    columns = [
        [
            value
            for chunk in getattr(column, "chunks", [column])
            for value in _restore_values(chunk, name in _TOOL_FIELDS)
        ]
        for name, column in zip(table.column_names, table.columns)
    ]
    names = table.column_names
    return [dict(zip(names, values)) for values in zip(*columns)]


def _restore_values(array: Any, in_tool: bool) -> list[Any]:
    """The values as they were before Arrow stored them, as far as that can be known."""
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
    """Arrow gives every object the keys of all its fellows, as nulls, which would show in a tool call."""
    fields = dict(zip(array.type.names, array.flatten()))
    # Where all objects have the same keys, none was added: a call's null argument is then its own.
    even = in_tool and all(f.null_count == array.null_count or f.type == "null" for f in fields.values())
    columns = {
        name: _restore_values(field, in_tool or name in _TOOL_FIELDS) for name, field in fields.items()
    }
    return [
        {name: column[n] for name, column in columns.items() if even or column[n] is not None}
        if valid
        else None
        for n, valid in enumerate(array.is_valid().to_pylist())
    ]


def _decode_json(text: str | None) -> Any:
    try:
        return text and JSON_DECODER.decode(text)
    except (ValueError, RecursionError):  # `datasets` leaves some plain text unencoded
        return text
