"""`data.eval_fraction`: choosing held-out rows, and keeping them out of every source's training rows.

Copies of a row must fall on one side. Rows are copies if the data gives them the same messages, whatever
system prompt or template their sources add.
"""

import hashlib
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from padless.chat.fields import normalise_name
from padless.data.examples import Examples, short_digest
from padless.errors import UserError

Keys = NDArray[np.uint64]  # one a row, and equal for copies
NO_KEYS: Keys = np.zeros(0, np.uint64)
_ID_COLUMNS = ("id", "idx", "index", "uid", "uuid")  # columns that differ between copies
_MAX_USUAL_COPIES = 8  # so many rows may share a prompt by chance, or as several solutions to one problem


class SplitRequest(NamedTuple):
    """A source's rows, and the share of them to hold out."""

    examples: Examples
    fraction: float
    has_environment: bool = False

    @property
    def wanted(self) -> int:
        return max(1, round(self.fraction * len(self.examples))) if self.fraction else 0


class HeldOutSplit(NamedTuple):
    train: Examples
    held_out: Examples | None
    notes: list[str]


def hold_out(sources: dict[str, SplitRequest]) -> dict[str, HeldOutSplit]:
    """The same rows for every seed, so that runs compare. Both parts keep the file's order."""
    if not any(rows.fraction for rows in sources.values()):
        return {name: HeldOutSplit(rows.examples, None, []) for name, rows in sources.items()}
    shared = np.concatenate([_find_shared_prompts(rows) for rows in sources.values()])
    keys = {name: _compute_keys(rows, shared) for name, rows in sources.items()}
    held, trained, taken = NO_KEYS, NO_KEYS, {}
    for name, rows in sources.items():
        taken[name] = _choose_held_out(keys[name], rows.wanted, held, trained)
        held = np.concatenate([held, keys[name][taken[name]]])
        trained = np.concatenate([trained, keys[name][~taken[name]]]) if rows.wanted else trained

    # One source's template may also turn its rows into the tokens that another source holds out.
    tokens = {name: _digest_tokens(rows.examples) for name, rows in sources.items() if len(sources) > 1}
    splits = {}
    for name, rows in sources.items():
        leaking, shares_prompt = np.isin(keys[name], held), np.isin(rows.examples.message_digests, shared)
        for other in tokens.keys() - {name}:
            leaking |= np.isin(tokens[name], tokens[other][taken[other]]) & ~shares_prompt
        splits[name] = _apply_split(rows, taken[name], leaking & ~taken[name])
        if rows.wanted and (count := shares_prompt.sum()):
            splits[name].notes.append(
                f"{count:,} rows share their prompt with many others, and are held out by their other columns"
            )
    return splits


def hold_out_by_tokens(rows: SplitRequest) -> HeldOutSplit:
    """`data.compat_version=1`: a share of the distinct token sequences, without regard to other sources."""
    if not rows.fraction:
        return HeldOutSplit(rows.examples, None, [])
    digests = _digest_tokens(rows.examples)
    distinct = _shuffle_groups(digests)[0]
    taken = np.isin(digests, distinct[: max(1, round(rows.fraction * len(distinct)))])
    return _apply_split(rows, taken, np.zeros_like(taken))


def count_overlap(train: list[Examples], held_out: Examples) -> int:
    """How many held-out rows have the tokens of a training row."""
    return int(np.isin(_digest_tokens(held_out), np.concatenate(list(map(_digest_tokens, train)))).sum())


def _find_shared_prompts(rows: SplitRequest) -> Keys:
    """Messages that more rows have than are to be held out. They are an instruction, and not the task."""
    if not rows.wanted:
        return NO_KEYS
    digests, sizes = np.unique(rows.examples.message_digests, return_counts=True)
    return digests[sizes > max(rows.wanted, 0 if rows.has_environment else _MAX_USUAL_COPIES)]


def _compute_keys(rows: SplitRequest, shared: Keys) -> Keys:
    keys = rows.examples.message_digests.copy()
    for index in np.flatnonzero(np.isin(keys, shared)):
        example = rows.examples[int(index)]
        if any(len(sequence.response) for sequence in example.sequences):  # only its tokens are learnt
            task: Any = [sequence.tokens.tolist() for sequence in example.sequences]
        else:
            task = _get_task_columns(example.row, rows.has_environment)
        keys[index] = short_digest(repr((int(keys[index]), task)))
    return keys


def _get_task_columns(row: dict[str, Any], has_environment: bool) -> list[tuple[str, str]]:
    """An environment may build its task from any column. A reward goes by the answer, if there is one."""
    columns = {normalise_name(name): str(value) for name, value in row.items() if value not in (None, "")}
    if not has_environment and "answer" in columns:
        return [("answer", columns["answer"])]
    return sorted(item for item in columns.items() if has_environment or item[0] not in _ID_COLUMNS)


def _choose_held_out(keys: Keys, wanted: int, held: Keys, trained: Keys) -> NDArray[np.bool_]:
    """About `wanted` rows, with all their copies. It agrees with the earlier sources as far as it can."""
    if not wanted:
        return np.zeros(len(keys), bool)
    groups, sizes = _shuffle_groups(keys)
    order = np.argsort(np.isin(groups, trained).astype(int) - np.isin(groups, held), kind="stable")
    chosen, count = [], 0
    for group in order:
        if count + sizes[group] / 2 <= wanted:  # it brings the count nearer
            chosen.append(group)
            count += sizes[group]
        if count >= wanted:
            break
    return np.isin(keys, groups[chosen or [order[sizes[order].argmin()]]])


def _shuffle_groups(keys: Keys) -> tuple[Keys, NDArray[np.int64]]:
    """The distinct keys and how many rows have each, in an order that is fixed for a file."""
    groups, first_rows, sizes = np.unique(keys, return_index=True, return_counts=True)
    order = np.argsort(first_rows)[np.random.default_rng(0).permutation(len(groups))]
    return groups[order], sizes[order]


def _apply_split(rows: SplitRequest, taken: NDArray[np.bool_], leaking: NDArray[np.bool_]) -> HeldOutSplit:
    examples, notes, held_out = rows.examples, [], None
    if rows.wanted:
        held_out = examples.select(np.flatnonzero(taken))
        held_out.dropped_lengths = held_out.dropped_lengths[:0]
        notes.append(f"{len(held_out):,} rows held out by data.eval_fraction")
    if leaking.any():
        notes.append(f"{leaking.sum():,} rows are not trained on, since another source holds them out")
    kept = np.flatnonzero(~(taken | leaking))
    return HeldOutSplit(examples if len(kept) == len(examples) else examples.select(kept), held_out, notes)


def require_training_rows(rows: SplitRequest, split: HeldOutSplit) -> None:
    if len(split.train) or not len(rows.examples):
        return
    if len(split.held_out or ()) < len(rows.examples):
        raise UserError("No row is left to train on, since other sources hold them out. Remove this source.")
    distinct = len(np.unique(rows.examples.message_digests))
    raise UserError(
        f"data.eval_fraction={rows.fraction} leaves none of {distinct} distinct rows to train on."
    )


def _digest_tokens(examples: Examples) -> Keys:
    """Straight from the arrays: building a million examples would take far longer."""
    if not len(examples):
        return NO_KEYS
    arrays = examples._arrays
    tokens, bounds = arrays["tokens"].data, arrays["token_offsets"][arrays["sequence_offsets"]].tolist()
    digests = (hashlib.blake2b(tokens[start:end], digest_size=8).digest() for start, end in pairwise(bounds))
    return np.frombuffer(b"".join(digests), np.uint64)[examples._stored]
