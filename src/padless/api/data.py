"""Writes the in-memory datasets of `padless.train` to files that `data=file` reads."""

import json
import os
import sys
import uuid
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from PIL import Image

from padless.api.staging import stage
from padless.errors import UserError, first_line
from padless.images.decode import encode_image, find_media_type, is_image_file
from padless.images.identity import digest_image
from padless.paths import digest_files

ROWS = "rows.json"


def data_overrides(dataset: Any, eval_dataset: Any, given_keys: set[str]) -> dict[str, Any]:
    """Write in-memory datasets to temporary files, and return the config overrides that point to them.

    `given_keys` are the config keys that the caller has overridden already.
    """
    if isinstance(dataset, Mapping) and "train" in dataset:
        dataset, eval_dataset = _choose_splits(dataset, eval_dataset)
    overrides: dict[str, Any] = {}
    sets: dict[str, Any] = {}
    if isinstance(eval_dataset, Mapping):
        for name, data in eval_dataset.items():
            sets[name] = {"path": _stage_dataset(data, f"eval_dataset[{name!r}]")}
        eval_dataset = None
    for key, name, data in (
        ("data.path", "dataset", dataset),
        ("data.eval_path", "eval_dataset", eval_dataset),
    ):
        if data is not None:
            if key in given_keys:
                raise UserError(f"Give {name}= or {key}, not both.")
            overrides[key] = _stage_dataset(data, name)
    if overrides and "data" not in given_keys:
        overrides = {"data": "file"} | overrides
    return overrides | ({"eval.sets": sets} if sets else {})


def stage_nested_datasets(value: Any, key: str = "") -> Any:
    """Write each in-memory dataset in a dict of overrides to a temporary file, and put its path instead."""
    if isinstance(value, Mapping):
        return {
            name: stage_nested_datasets(item, f"{key}.{name}".lstrip(".+")) for name, item in value.items()
        }
    is_rows = isinstance(value, list) and any(isinstance(row, Mapping) for row in value)
    is_table = _is_instance(value, "datasets", "Dataset") or _is_instance(value, "pandas", "DataFrame")
    is_path_key = key.endswith((".path", ".eval_path"))
    return _stage_dataset(value, key) if is_path_key and (is_rows or is_table) else value


def _choose_splits(splits: Mapping[str, Any], eval_dataset: Any) -> tuple[Any, Any]:
    """Return the training split of a `DatasetDict`, and the held-out split unless one is given."""
    others = [name for name in splits if name != "train"]
    if eval_dataset is not None or not others:
        return splits["train"], eval_dataset
    if len(others) > 1 or not others[0].startswith(("val", "test", "eval", "dev")):
        raise UserError(
            f"dataset has the splits {', '.join(splits)}. Say which is held out, as in "
            f'eval_dataset=dataset["{others[0]}"], or pass dataset["train"] alone.'
        )
    return splits["train"], splits[others[0]]


def _stage_dataset(data: Any, name: str) -> Any:
    """Write a dataset to a temporary folder and return its path. `name` is what error messages call it."""
    if isinstance(data, str | os.PathLike):
        return data
    if _is_instance(data, "pandas", "DataFrame"):
        data = _from_pandas(data, name)
    is_dataset = _is_instance(data, "datasets", "Dataset")
    if isinstance(data, Mapping):
        raise UserError(
            f"{name} is a dict of {', '.join(map(str, data))}. Pass one split, or a list of rows."
        )
    if not (is_dataset or isinstance(data, list | tuple)):
        raise UserError(
            f"{name} takes a Dataset, a DataFrame, a list of dicts or a path, not a {type(data).__name__}. "
            "For a stream, pass list(stream.take(n))."
        )
    if not len(data):
        raise UserError(f"{name} has no rows.")
    if is_dataset and data.format["type"] != "custom":
        return stage("data", partial(_write_table, data))
    return stage("data", partial(_write_rows, data, name)) / ROWS  # a transform's output is not in the table


def _from_pandas(frame: Any, name: str) -> Any:
    import datasets
    import pyarrow as pa

    if len(repeated := frame.columns[frame.columns.duplicated()]):
        raise UserError(f"{name} has two columns called {repeated[0]}. Rename or drop one.")
    unfit = (pa.ArrowException, OverflowError)
    try:
        return datasets.Dataset.from_pandas(frame, preserve_index=False)
    except unfit:
        for column, values in frame.items():  # find the column, which Arrow's error may not name
            try:
                pa.array(values, from_pandas=True)
            except unfit as error:
                kinds = ", ".join(sorted({type(value).__name__ for value in values.dropna()}))
                raise UserError(
                    f"The column {column} of {name} cannot be stored as one type (it holds {kinds}): "
                    f"{first_line(error)}. Convert it, as with df[{column!r}].astype(str), or pass "
                    'df.to_dict("records"), which keeps each value as it is.'
                ) from None
        raise


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Return whether `value` is a `module.name`, without importing the module."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _write_table(dataset: Any, folder: Path) -> str:
    """Save a `Dataset` as Arrow files and return their hash. Parquet could not store an empty dict."""
    import datasets

    data_format = dataset.format
    dataset = dataset.with_format(None)
    if data_format["columns"] is not None and not data_format["output_all_columns"]:
        dataset = dataset.select_columns(data_format["columns"])
    had_bars = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    try:
        dataset.save_to_disk(str(folder))
    finally:
        if had_bars:
            datasets.enable_progress_bars()
    return digest_files(sorted(folder.glob("*.arrow")))


def _write_rows(rows: Iterable[Any], name: str, folder: Path) -> str:
    """Save rows as a JSON array and return its hash. Each row gets a line, so errors can name the row."""
    encoder = _RowEncoder()
    with (folder / ROWS).open("w", encoding="utf-8") as file:
        for number, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise UserError(f"{name}[{number}] must be a dict of columns, not a {type(row).__name__}.")
            try:
                file.write((",\n" if number else "[") + encoder.encode(row))
            except UserError as error:
                raise UserError(f"{name}[{number}]: {error}") from None
            except (TypeError, ValueError) as error:
                raise UserError(f"{name}[{number}] cannot be written as JSON: {error}.") from None
        file.write("]\n")
    return digest_files([folder / ROWS])


class _RowEncoder(json.JSONEncoder):
    """Writes mappings, arrays, tensors and paths as JSON. An image is saved, and written as its path."""

    def default(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, Image.Image):
            return self._save(encode_image(value))
        if isinstance(value, bytes) and is_image_file(value):
            return self._save(value)
        if not hasattr(value, "tolist"):  # NumPy's and torch's
            raise TypeError(f"it holds a {type(value).__name__}")
        return value.tolist()

    @cached_property
    def _folder(self) -> Path:
        """One folder for all calls, whose files are named by content, so that equal rows give equal JSON."""
        return stage("images", lambda folder: "shared")

    def _save(self, data: bytes) -> str:
        path = self._folder / f"{digest_image(data).hex()}.{find_media_type(data).removeprefix('image/')}"
        if not path.exists():
            (draft := path.with_name(uuid.uuid4().hex)).write_bytes(data)
            draft.replace(path)
        return str(path)
