"""Several sources and evaluation sets as one run's data."""

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from padless.chat.fields import normalise_name
from padless.config import DataConfig
from padless.config.data import as_list, reads_key
from padless.config.sources import DataSource, errors_in_source, in_its_keys
from padless.data.columns import find_template_columns, get_configured_names, get_nested_field
from padless.data.examples import ConcatExamples, Examples
from padless.data.files import has_splits
from padless.data.held_out import (
    HeldOutSplit,
    SplitRequest,
    count_overlap,
    hold_out,
    hold_out_by_tokens,
    require_training_rows,
)
from padless.data.load import LoadedData, open_sources
from padless.data.rows import RowError
from padless.errors import UserError


@dataclass(frozen=True)
class DataMix:
    """Data that is no mix is one source, with an empty name."""

    sources: dict[str, Examples]  # to train on
    sets: dict[str, Examples]  # the sources' held-out rows, and then the evaluation sets
    train: Examples | ConcatExamples
    eval: Examples | ConcatExamples | None
    notes: list[str]  # for the run's summary
    fingerprint: str  # of the training examples


def load_mix(parts: dict[str, DataSource], load: Callable[[DataConfig], LoadedData]) -> DataMix:
    loaded = {}
    for name, part in parts.items():
        with errors_in_source(part):
            if part.is_eval_set and part.data.eval_split and as_list(part.data.eval_path):
                _require_splits(part.data)
            loaded[name] = load(replace(_inherit_columns(part), eval_fraction=0.0))
    splits = _split_sources(parts, loaded)

    sources, sets, notes = dict[str, Examples](), dict[str, Examples](), list[str]()
    for name, part in parts.items():
        data = loaded[name]
        train, held_out, split_notes = splits.get(name) or HeldOutSplit(data.train, None, [])
        notes += [f"{name}: {in_its_keys(part, note)}" if name else note for note in data.notes + split_notes]
        if not part.is_eval_set and len(train):
            sources[name] = train.named(name)
        elif not part.is_eval_set and name:
            raise UserError(f"{part.key} has no rows to train on. To evaluate only, put it under eval.sets.")
        if held_out := held_out or data.eval:
            sets[name] = held_out.named(name)
    notes += _describe_leaks(parts, sources, sets)

    digests = {name: examples.fingerprint for name, examples in sources.items()}
    fingerprint = hashlib.sha256(json.dumps(digests).encode()).hexdigest()
    return DataMix(
        sources,
        sets,
        _concatenate(sources),
        _concatenate(sets) or None,
        notes,
        digests.get("", "") if "" in parts else fingerprint,
    )


def _split_sources(parts: dict[str, DataSource], loaded: dict[str, LoadedData]) -> dict[str, HeldOutSplit]:
    """Of the files and Hub data sets that are trained on. They are split together, since they may overlap."""
    unsplit = {
        name: SplitRequest(loaded[name].train, part.data.eval_fraction, part.env.active)
        for name, part in parts.items()
        if not part.is_eval_set and reads_key(part.data.source, "split")
    }
    if any(part.data.compat_version == 1 for part in parts.values()):
        splits = {name: hold_out_by_tokens(rows) for name, rows in unsplit.items()}
    else:
        splits = hold_out(unsplit)
    for name, rows in unsplit.items():
        with errors_in_source(parts[name]):
            require_training_rows(rows, splits[name])
    return splits


def _concatenate(splits: dict[str, Examples]) -> Examples | ConcatExamples:
    return next(iter(splits.values())) if len(splits) == 1 else ConcatExamples(list(splits.values()))


def _require_splits(data: DataConfig) -> None:
    if not has_splits(data.eval_path):
        raise UserError(f"{data.eval_path} has no splits for data.split to choose from.")


def _describe_leaks(
    parts: dict[str, DataSource], sources: dict[str, Examples], sets: dict[str, Examples]
) -> Iterator[str]:
    """Between parts. Each has looked at its own rows, and generated rows are the same by design or never."""
    for name, held_out in sets.items():
        if parts[name].data.eval_fraction and parts[name].data.compat_version > 1:
            continue  # `hold_out` has kept these apart
        others = [examples for source, examples in sources.items() if source != name]
        if (
            others
            and reads_key(parts[name].data.source, "split")
            and (both := count_overlap(others, held_out))
        ):
            yield f"{name}: {both:,} of {len(held_out):,} held-out rows are also in the training data"


# MERGED: The columns that an evaluation set takes over from the training data.


def _inherit_columns(part: DataSource) -> DataConfig:
    """The set's settings, with each inherited column that it has and puts to no other use."""
    data = part.data
    used = get_configured_names(data) | find_template_columns(data)
    ignored = [
        *data.ignore_columns,
        *(name for name in part.inherited_ignored if normalise_name(name) not in used),
    ]
    taken = {
        *map(normalise_name, ignored),
        *(normalise_name(name) for name in vars(data.columns).values() if name),
    }
    offered = {
        role: name for role, name in part.inherited_columns.items() if normalise_name(name) not in taken
    }

    def with_columns(columns: dict[str, str]) -> DataConfig:
        return replace(data, columns=replace(data.columns, **columns), ignore_columns=ignored)

    # A table's header is found by the names that are asked for.
    absent = (
        _find_absent_columns(with_columns(offered), set(map(normalise_name, offered.values())))
        if offered
        else set()
    )
    return with_columns({role: name for role, name in offered.items() if normalise_name(name) not in absent})


def _find_absent_columns(data: DataConfig, names: set[str]) -> set[str]:
    """Those of the columns that no held-out row has."""
    if not (source := open_sources(data)[1]):
        return names
    try:
        for _, row in source.read():
            names = names - set(map(normalise_name, row))
            names = {name for name in names if "." not in name or get_nested_field(row, name) is None}
            if not names:
                break
    except RowError as error:
        raise UserError(f"{source.name}, {source.unit} {error.number}: {error}") from error
    return names
