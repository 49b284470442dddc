"""Data in the caller's memory, as the files that `data=file` reads."""

import json
import os
import sys
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from padless.api.staging import keep
from padless.errors import UserError, first_line
from padless.paths import digest_files

ROWS = "rows.json"


def data_settings(dataset: Any, eval_dataset: Any, given: set[str]) -> dict[str, Any]:
    """`given` holds the keys of the caller's own overrides."""
    if _is_splits(dataset):
        dataset, eval_dataset = _splits(dataset, eval_dataset)
    settings: dict[str, Any] = {}
    sets: dict[str, Any] = {}
    if isinstance(eval_dataset, Mapping):
        sets = {name: {"path": _path(data, f"eval_dataset[{name!r}]")} for name, data in eval_dataset.items()}
        eval_dataset = None
    for key, name, data in (
        ("data.path", "dataset", dataset),
        ("data.eval_path", "eval_dataset", eval_dataset),
    ):
        if data is not None:
            if key in given:
                raise UserError(f"Give {name}= or {key}, not both.")
            settings[key] = _path(data, name)
    if settings and "data" not in given:
        settings = {"data": "file"} | settings
    return settings | ({"eval.sets": sets} if sets else {})


def with_paths(value: Any, key: str = "") -> Any:
    """Overrides with each data set in them, such as a mix's source, replaced by its path."""
    if isinstance(value, Mapping):
        return {name: with_paths(each, f"{key}.{name}".lstrip(".+")) for name, each in value.items()}
    is_rows = isinstance(value, list) and any(isinstance(row, Mapping) for row in value)
    is_data = is_rows or _is(value, "datasets", "Dataset") or _is(value, "pandas", "DataFrame")
    return _path(value, key) if is_data and key.endswith((".path", ".eval_path")) else value


def _is_splits(data: Any) -> bool:
    return isinstance(data, Mapping) and "train" in data


def _splits(splits: Mapping[str, Any], eval_dataset: Any) -> tuple[Any, Any]:
    others = [name for name in splits if name != "train"]
    if eval_dataset is not None or not others:
        return splits["train"], eval_dataset
    if len(others) > 1 or not others[0].startswith(("val", "test", "eval", "dev")):
        raise UserError(
            f"dataset has the splits {', '.join(splits)}. Say which is held out, as in "
            f'eval_dataset=dataset["{others[0]}"], or pass dataset["train"] alone.'
        )
    return splits["train"], splits[others[0]]


def _path(data: Any, name: str) -> Any:
    if isinstance(data, str | os.PathLike):
        return data
    if _is(data, "pandas", "DataFrame"):
        data = _from_pandas(data, name)
    is_dataset = _is(data, "datasets", "Dataset")
    if isinstance(data, Mapping):
        raise UserError(
            f"{name} is a dict of {', '.join(map(str, data))}. Pass one split, or a list of rows."
        )
    if not (is_dataset or isinstance(data, list | tuple)):
        raise UserError(
            f"{name} takes a Dataset, a DataFrame, a list of dicts or a path, not a {type(data).__name__}. "
            "Of a stream, pass list(stream.take(n))."
        )
    if not len(data):
        raise UserError(f"{name} has no rows.")
    if is_dataset and data.format["type"] != "custom":
        return keep("data", partial(_write_table, data))
    return keep("data", partial(_write_rows, data, name)) / ROWS  # a transform's rows are in no table


def _from_pandas(frame: Any, name: str) -> Any:
    import datasets
    import pyarrow as pa

    if len(repeated := frame.columns[frame.columns.duplicated()]):
        raise UserError(f"{name} has two columns called {repeated[0]}. Rename or drop one.")
    unfit = (pa.ArrowException, OverflowError)
    try:
        return datasets.Dataset.from_pandas(frame, preserve_index=False)
    except unfit:
        for column, values in frame.items():  # Arrow's errors do not all name it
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


def _is(value: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _write_table(dataset: Any, folder: Path) -> str:
    """As Arrow, since Parquet cannot hold a tool call that has no arguments."""
    import datasets

    shown = dataset.format
    dataset = dataset.with_format(None)
    if shown["columns"] is not None and not shown["output_all_columns"]:
        dataset = dataset.select_columns(shown["columns"])
    had_bars = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    try:
        dataset.save_to_disk(str(folder))
    finally:
        if had_bars:
            datasets.enable_progress_bars()
    return digest_files(sorted(folder.glob("*.arrow")))


def _write_rows(rows: Iterable[Any], name: str, folder: Path) -> str:
    """An array with a row a line, so that a message's line number is the row's."""
    with (folder / ROWS).open("w", encoding="utf-8") as file:
        for number, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise UserError(f"{name}[{number}] must be a dict of columns, not a {type(row).__name__}.")
            try:
                file.write((",\n" if number else "[") + json.dumps(row, default=_plain))
            except (TypeError, ValueError) as error:
                raise UserError(f"{name}[{number}] cannot be written as JSON: {error}.") from None
        file.write("]\n")
    return digest_files([folder / ROWS])


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if not hasattr(value, "tolist"):  # NumPy's and torch's
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.tolist()
