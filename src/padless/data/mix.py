"""Several sources and evaluation sets as one run's data."""

import hashlib
import json
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, chain

import numpy as np
from numpy.typing import NDArray

from padless.batch import Example
from padless.config import DataConfig
from padless.config.data import as_list, reads_key
from padless.config.parts import Part, in_its_keys, naming
from padless.data.held_out import Split, Unsplit, hold_out, hold_out_by_tokens, overlap, require_training_rows
from padless.data.load import Data
from padless.data.paths import has_splits
from padless.data.set_columns import with_inherited_columns
from padless.data.store import Examples
from padless.errors import UserError


class Joined:
    """Splits end to end. Each example keeps its source, and its index there."""

    def __init__(self, splits: list[Examples]) -> None:
        self._splits, self._starts = splits, list(accumulate(map(len, splits), initial=0))
        none = np.zeros(0, np.int64)
        self.lengths: NDArray[np.int64] = np.concatenate([none, *(each.lengths for each in splits)])
        self.dropped_lengths = np.concatenate([none, *(each.dropped_lengths for each in splits)])

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Example]:
        return chain.from_iterable(self._splits)

    def __getitem__(self, place: int) -> Example:
        place = range(len(self))[place]
        number = bisect_right(self._starts, place) - 1
        return self._splits[number][place - self._starts[number]]


@dataclass(frozen=True)
class Mix:
    """Data that is no mix is one source, with an empty name."""

    sources: dict[str, Examples]  # to train on
    sets: dict[str, Examples]  # the sources' held-out rows, and then the evaluation sets
    train: Examples | Joined
    eval: Examples | Joined | None
    notes: list[str]  # for the run's summary
    fingerprint: str  # of the training examples


def load_mix(parts: dict[str, Part], load: Callable[[DataConfig], Data]) -> Mix:
    loaded = {}
    for name, part in parts.items():
        with naming(part):
            if part.is_set and part.data.eval_split and as_list(part.data.eval_path):
                _require_splits(part.data)
            loaded[name] = load(replace(with_inherited_columns(part), eval_fraction=0.0))
    splits = _splits(parts, loaded)

    sources, sets, notes = dict[str, Examples](), dict[str, Examples](), list[str]()
    for name, part in parts.items():
        data = loaded[name]
        train, held_out, split_notes = splits.get(name) or Split(data.train, None, [])
        notes += [f"{name}: {in_its_keys(part, note)}" if name else note for note in data.notes + split_notes]
        if not part.is_set and len(train):
            sources[name] = train.named(name)
        elif not part.is_set and name:
            raise UserError(f"{part.key} has no rows to train on. To evaluate only, put it under eval.sets.")
        if held_out := held_out or data.eval:
            sets[name] = held_out.named(name)
    notes += _leaks(parts, sources, sets)

    digests = {name: examples.fingerprint for name, examples in sources.items()}
    fingerprint = hashlib.sha256(json.dumps(digests).encode()).hexdigest()
    return Mix(
        sources,
        sets,
        _joined(sources),
        _joined(sets) or None,
        notes,
        digests.get("", "") if "" in parts else fingerprint,
    )


def _splits(parts: dict[str, Part], loaded: dict[str, Data]) -> dict[str, Split]:
    """Of the files and Hub data sets that are trained on. They are split together, since they may overlap."""
    unsplit = {
        name: Unsplit(loaded[name].train, part.data.eval_fraction, part.env.active)
        for name, part in parts.items()
        if not part.is_set and reads_key(part.data.source, "split")
    }
    if any(part.data.compat_version == 1 for part in parts.values()):
        splits = {name: hold_out_by_tokens(rows) for name, rows in unsplit.items()}
    else:
        splits = hold_out(unsplit)
    for name, rows in unsplit.items():
        with naming(parts[name]):
            require_training_rows(rows, splits[name])
    return splits


def _joined(splits: dict[str, Examples]) -> Examples | Joined:
    return next(iter(splits.values())) if len(splits) == 1 else Joined(list(splits.values()))


def _require_splits(data: DataConfig) -> None:
    if not has_splits(data.eval_path):
        raise UserError(f"{data.eval_path} has no splits for data.split to choose from.")


def _leaks(parts: dict[str, Part], sources: dict[str, Examples], sets: dict[str, Examples]) -> Iterator[str]:
    """Between parts. Each has looked at its own rows, and generated rows are the same by design or never."""
    for name, held_out in sets.items():
        if parts[name].data.eval_fraction and parts[name].data.compat_version > 1:
            continue  # `hold_out` has kept these apart
        others = [examples for source, examples in sources.items() if source != name]
        if others and reads_key(parts[name].data.source, "split") and (both := overlap(others, held_out)):
            yield f"{name}: {both:,} of {len(held_out):,} held-out rows are also in the training data"
