"""Sources that are Arrow tables: Parquet, folders saved by `datasets`, and the Hub."""

from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from padless.config import DataConfig
from padless.data.rows import Rows, Source, digest_files, listing
from padless.errors import UserError, first_line

BATCH_ROWS = 1024


def parquet_rows(file: IO[bytes], name: str) -> Rows:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        yield from _rows(pq.ParquetFile(file).iter_batches(BATCH_ROWS))
    except pa.ArrowException as error:
        raise UserError(f"Cannot read {name} as Parquet: {first_line(error)}") from error


def saved_source(folder: Path, split: str | None) -> Source:
    if not any((folder / name).is_file() for name in ("state.json", "dataset_dict.json")):
        raise UserError(f"{folder} is a folder that `save_to_disk` did not write. Name a file in it.")
    try:
        dataset = _datasets().load_from_disk(str(folder), keep_in_memory=False)
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"Cannot read {folder}: {first_line(error)}") from error
    if not isinstance(dataset, dict):
        return _source(str(folder), dataset, "")
    if split not in dataset:
        raise UserError(
            f"{folder} has the splits {listing(dataset)}. Set data.split or data.eval_split to one."
        )
    return _source(f"{folder} ({split})", dataset[split], "")


def hub_source(data: DataConfig, split: str) -> Source:
    try:
        dataset = _datasets().load_dataset(
            data.name, data.subset, split=split, revision=data.revision, keep_in_memory=False
        )
    except Exception as error:  # the Hub client, the file system and the builders each have their own
        raise UserError(
            f"Cannot load the split {split} of {data.name}. Check data.name, data.subset, data.split and the "
            f"connection.\n{' '.join(str(error).split())[:400]}"
        ) from error
    return _source(f"{data.name} ({split})", dataset, split)


def _datasets() -> Any:
    import datasets  # takes a second or two

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    return datasets


def _source(name: str, dataset: Any, split: str) -> Source:
    # A slice such as `train[:100]` lies in the files of its whole split.
    digest = digest_files(Path(file["filename"]) for file in dataset.cache_files) + split
    return Source(name, digest, lambda: _rows(dataset.with_format("arrow").iter(BATCH_ROWS)), "row")


def _rows(tables: Iterable[Any]) -> Rows:
    rows = (row for table in tables for row in _table_rows(table))
    return enumerate(rows, 1)


def _table_rows(table: Any) -> list[dict[str, Any]]:
    rows = table.to_pylist()
    for field in table.schema:
        if field.type.num_fields:
            for row in rows:
                row[field.name] = _without_nulls(row[field.name])
    return rows


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object the keys of all its fellows, which would show in a rendered tool call."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
