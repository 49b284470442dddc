"""Combine a run's data sources and evaluation sets, and hold rows out across all of them."""

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from padless.chat.fields import normalise_name
from padless.config import DataConfig
from padless.config.data import as_list, reads_key
from padless.config.sources import DataSource, errors_in_source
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
    """All of a run's examples, by source. A run without `data=mix` has one source, whose name is ""."""

    sources: dict[str, Examples]  # the training examples of each source
    sets: dict[str, Examples]  # each source's held-out examples, and then the evaluation sets
    train: Examples | ConcatExamples  # all of `sources`
    eval: Examples | ConcatExamples | None  # all of `sets`
    notes: list[str]  # for the run's summary
    fingerprint: str  # of the training examples


def load_mix(sources: dict[str, DataSource], load: Callable[[DataConfig], LoadedData]) -> DataMix:
    """Load every source and evaluation set by calling `load` on its config, then apply `eval_fraction`."""
    loaded = {}
    for name, source in sources.items():
        with errors_in_source(source):
            data = source.data
            if (
                source.is_eval_set
                and data.eval_split
                and as_list(data.eval_path)
                and not has_splits(data.eval_path)
            ):
                raise UserError(f"{data.eval_path} has no splits for {data.key('split')} to choose from.")
            loaded[name] = load(replace(_inherit_columns(source), eval_fraction=0.0))
    splits = _split_sources(sources, loaded)

    train_sets: dict[str, Examples] = {}
    eval_sets: dict[str, Examples] = {}
    notes: list[str] = []
    for name, source in sources.items():
        train, held_out, split_notes = splits.get(name) or HeldOutSplit(loaded[name].train, None, [])
        for note in loaded[name].notes + split_notes:
            notes.append(f"{name}: {note}" if name else note)
        if not source.is_eval_set and len(train):
            train_sets[name] = train.tag(name)
        elif not source.is_eval_set and name:
            raise UserError(
                f"{source.key} has no rows to train on. To evaluate only, put it under eval.sets."
            )
        if held_out := held_out or loaded[name].eval:
            eval_sets[name] = held_out.tag(name)
    notes += _describe_leaks(sources, train_sets, eval_sets)

    fingerprints = {name: examples.fingerprint for name, examples in train_sets.items()}
    if "" in sources:
        fingerprint = fingerprints.get("", "")
    else:
        fingerprint = hashlib.sha256(json.dumps(fingerprints).encode()).hexdigest()
    return DataMix(
        train_sets, eval_sets, _concatenate(train_sets), _concatenate(eval_sets) or None, notes, fingerprint
    )


def _split_sources(sources: dict[str, DataSource], loaded: dict[str, LoadedData]) -> dict[str, HeldOutSplit]:
    """Hold rows out of the files and Hub datasets for training, all together since they may overlap."""
    requests = {
        name: SplitRequest(
            loaded[name].train, source.data.eval_fraction, source.env.active, source.data.key("eval_fraction")
        )
        for name, source in sources.items()
        if not source.is_eval_set and reads_key(source.data.source, "split")
    }
    if any(source.data.compat_version == 1 for source in sources.values()):
        splits = {name: hold_out_by_tokens(request) for name, request in requests.items()}
    else:
        splits = hold_out(requests)
    for name, request in requests.items():
        with errors_in_source(sources[name]):
            require_training_rows(request, splits[name])
    return splits


def _concatenate(datasets: dict[str, Examples]) -> Examples | ConcatExamples:
    return next(iter(datasets.values())) if len(datasets) == 1 else ConcatExamples(list(datasets.values()))


def _describe_leaks(
    sources: dict[str, DataSource], train_sets: dict[str, Examples], eval_sets: dict[str, Examples]
) -> Iterator[str]:
    """Yield a remark for each evaluation set that overlaps with another source's training examples."""
    for name, held_out in eval_sets.items():
        data = sources[name].data
        if data.eval_fraction and data.compat_version > 1:
            continue  # `hold_out` has kept these apart
        if not reads_key(data.source, "split"):
            continue  # generated rows overlap by design or never
        others = [examples for other, examples in train_sets.items() if other != name]
        if others and (overlap := count_overlap(others, held_out)):
            yield f"{name}: {overlap:,} of {len(held_out):,} held-out rows are also in the training data"


def _inherit_columns(source: DataSource) -> DataConfig:
    """Return an evaluation set's config, with the training data's column settings wherever they fit the set.

    A column mapping is inherited if the set's rows have that column and its config has no other use for it.
    """
    data = source.data
    used = get_configured_names(data) | find_template_columns(data)
    ignored = [
        *data.ignore_columns,
        *(name for name in source.inherited_ignored if normalise_name(name) not in used),
    ]
    taken = {normalise_name(name) for name in (*ignored, *filter(None, vars(data.columns).values()))}
    inherited = {
        column: name for column, name in source.inherited_columns.items() if normalise_name(name) not in taken
    }

    def build_config(columns: dict[str, str]) -> DataConfig:
        return replace(data, columns=replace(data.columns, **columns), ignore_columns=ignored)

    if inherited:
        # The rows are read with all inherited names configured, since those identify a CSV file's header.
        absent = _find_absent_columns(build_config(inherited), set(map(normalise_name, inherited.values())))
        inherited = {column: name for column, name in inherited.items() if normalise_name(name) not in absent}
    return build_config(inherited)


def _find_absent_columns(data: DataConfig, names: set[str]) -> set[str]:
    """Return those of the column names that none of the held-out rows has."""
    _, held_out = open_sources(data)
    if not held_out:
        return names
    try:
        for _, row in held_out.read():
            names = names - set(map(normalise_name, row))
            names = {name for name in names if "." not in name or get_nested_field(row, name) is None}
            if not names:
                break
    except RowError as error:
        raise held_out.locate(error) from error
    return names
