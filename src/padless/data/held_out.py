"""Apply `data.eval_fraction`: choose held-out rows, and keep them out of all datasets' training rows.

Duplicates are either all held out or all trained on. Rows are duplicates if their messages are the same
before any system prompt or prompt template is added. The examples that a long text was split into count as
duplicates of each other, so they stay together too.
"""

import hashlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from padless.chat.fields import normalise_name
from padless.data.examples import Examples, short_digest
from padless.errors import UserError

Keys = NDArray[np.uint64]  # a hash for each row, which is equal for duplicates
_NO_KEYS: Keys = np.zeros(0, np.uint64)
_ID_COLUMNS = ("id", "idx", "index", "uid", "uuid")  # these differ even between duplicates
_MAX_USUAL_COPIES = 8  # this many rows may share a prompt by chance, or as several solutions to one problem


class SplitRequest(NamedTuple):
    """One dataset's examples, and the fraction of them to hold out for evaluation."""

    examples: Examples
    fraction: float
    has_environment: bool
    key: str  # the config key that sets the fraction, for messages
    window: int | None = None  # for a streamed dataset, held-out rows come from this many first examples

    @property
    def num_candidates(self) -> int:
        """The number of examples, from the start, among which the held-out ones are chosen."""
        if not self.window or len(self.examples) < self.window:
            return len(self.examples)
        # Leave out the text that the window ends in, which may go on for any length, unless it is most of it.
        digests = self.examples.message_digests[: self.window]
        end = int(np.flatnonzero(digests != digests[-1]).max(initial=-1)) + 1
        return end if self.splits and 2 * end >= self.window else self.window

    @property
    def num_held_out(self) -> int:
        return max(1, round(self.fraction * self.num_candidates)) if self.fraction else 0

    @property
    def splits(self) -> bool:
        return bool(self.examples.metadata.get("splits"))


class HeldOutSplit(NamedTuple):
    """One dataset's training and held-out examples, with notes on the split to print at start-up."""

    train: Examples
    held_out: Examples | None
    notes: list[str]


def hold_out(requests: dict[str, SplitRequest]) -> dict[str, HeldOutSplit]:
    """Split each dataset into train and held-out rows, so that none trains on a row that another holds out.

    The split does not depend on the seed, and keeps the rows in file order.
    """
    if not any(request.fraction for request in requests.values()):
        return {name: HeldOutSplit(request.examples, None, []) for name, request in requests.items()}
    shared_prompts = np.concatenate([_find_shared_prompts(request) for request in requests.values()])
    keys = {name: _compute_keys(request, shared_prompts) for name, request in requests.items()}
    held_out_keys, train_keys, is_held_out = _NO_KEYS, _NO_KEYS, {}
    for name, request in requests.items():
        candidates = keys[name][: request.num_candidates]
        chosen = _choose_held_out(candidates, request.num_held_out, held_out_keys, train_keys)
        is_held_out[name] = np.pad(chosen, (0, len(keys[name]) - len(chosen)))
        held_out_keys = np.concatenate([held_out_keys, keys[name][is_held_out[name]]])
        if request.num_held_out:
            train_keys = np.concatenate([train_keys, candidates[~chosen]])

    # Also compare token ids across datasets: after its prompt template, a row may equal one that another
    # dataset holds out.
    tokens = {}
    if len(requests) > 1:
        tokens = {name: request.examples.compute_token_digests() for name, request in requests.items()}
    splits = {}
    for name, request in requests.items():
        leaks = np.isin(keys[name], held_out_keys)
        shares_prompt = np.isin(request.examples.message_digests, shared_prompts)
        for other in tokens.keys() - {name}:
            leaks |= np.isin(tokens[name], tokens[other][is_held_out[other]]) & ~shares_prompt
        splits[name] = _apply_split(request, is_held_out[name], leaks & ~is_held_out[name])
        if request.num_held_out and (count := shares_prompt.sum()):
            splits[name].notes.append(
                "the texts are too long to hold out whole, so held-out examples are cut from trained texts"
                if request.splits
                else f"{count:,} rows share their prompt with many others, and are held out by their other "
                "columns"
            )
    return splits


def hold_out_by_tokens(request: SplitRequest) -> HeldOutSplit:
    """Split one dataset by the older rule that `data.compat_version=1` selects.

    Rows count as duplicates only if their tokens are equal, and other datasets are not considered.
    """
    if not request.fraction:
        return HeldOutSplit(request.examples, None, [])
    digests = request.examples.compute_token_digests()
    distinct = _shuffle_groups(digests)[0]
    is_held_out = np.isin(digests, distinct[: max(1, round(request.fraction * len(distinct)))])
    return _apply_split(request, is_held_out, np.zeros_like(is_held_out))


def count_overlap(train: list[Examples], held_out: Examples) -> int:
    """Return the number of held-out examples that have the same tokens as a training example."""
    train_digests = np.concatenate([examples.compute_token_digests() for examples in train])
    return int(np.isin(held_out.compute_token_digests(), train_digests).sum())


def require_training_rows(request: SplitRequest, split: HeldOutSplit) -> None:
    """Raise if holding rows out has left a dataset with nothing to train on."""
    if len(split.train) or not len(request.examples):
        return
    if len(split.held_out or ()) < len(request.examples):
        raise UserError(
            "No row of this dataset is left to train on, since other sources in data.sources hold out the "
            "same rows for evaluation. Remove this dataset from the mix."
        )
    distinct = len(np.unique(request.examples.message_digests))
    raise UserError(f"{request.key}={request.fraction} leaves none of {distinct} distinct rows to train on.")


def _find_shared_prompts(request: SplitRequest) -> Keys:
    """Return the hashes of generic prompts: those used by so many rows that the rows cannot be duplicates.

    An example is "Solve the puzzle" in every row, with the puzzle in another column. For split texts, return
    those that are too long to hold out whole, and only if the others cannot fill half of the held-out set.
    """
    if not request.num_held_out:
        return _NO_KEYS
    digests, counts = np.unique(
        request.examples.message_digests[: request.num_candidates], return_counts=True
    )
    if request.splits:
        is_long = counts > 2 * request.num_held_out
        return digests[is_long] if 2 * counts[~is_long].sum() < request.num_held_out else _NO_KEYS
    return digests[counts > max(request.num_held_out, 0 if request.has_environment else _MAX_USUAL_COPIES)]


def _compute_keys(request: SplitRequest, shared_prompts: Keys) -> Keys:
    """Return a hash per row that is equal for duplicates.

    It is the hash of the row's messages. If that is in `shared_prompts` (one instruction used by many
    different rows), the row's tokens or other columns are hashed in as well.
    """
    keys = request.examples.message_digests.copy()
    is_shared = np.isin(keys, shared_prompts)
    if request.splits and is_shared.any():
        return np.where(is_shared, request.examples.compute_token_digests(), keys)
    for index in np.flatnonzero(is_shared):
        example = request.examples[int(index)]
        if any(len(sequence.response) for sequence in example.sequences):  # only its tokens are trained on
            task: Any = [sequence.tokens.tolist() for sequence in example.sequences]
        else:
            task = _get_task_columns(example.row, request.has_environment)
        keys[index] = short_digest(repr((int(keys[index]), task)))
    return keys


def _get_task_columns(row: dict[str, Any], has_environment: bool) -> list[tuple[str, str]]:
    """Return the (column, value) pairs that tell apart RL rows with the same prompt.

    With an environment, all columns count. Otherwise only `answer` does or, without it, all but id columns.
    """
    columns = {normalise_name(name): str(value) for name, value in row.items() if value not in (None, "")}
    if not has_environment and "answer" in columns:
        return [("answer", columns["answer"])]
    return sorted(item for item in columns.items() if has_environment or item[0] not in _ID_COLUMNS)


def _choose_held_out(keys: Keys, target: int, held_out_keys: Keys, train_keys: Keys) -> NDArray[np.bool_]:
    """Return a mask that holds out about `target` rows, keeping rows with the same hash in `keys` together.

    In a mix of datasets, the same row may occur in several. Rows that an earlier dataset holds out
    (`held_out_keys`) are preferred, and rows that one trains on (`train_keys`) are chosen last.
    """
    if not target:
        return np.zeros(len(keys), bool)
    groups, sizes = _shuffle_groups(keys)
    order = np.argsort(
        np.isin(groups, train_keys).astype(int) - np.isin(groups, held_out_keys), kind="stable"
    )
    chosen, count = [], 0
    for group in order:
        if count + sizes[group] / 2 <= target:  # the group brings the count nearer to the target
            chosen.append(group)
            count += sizes[group]
        if count >= target:
            break
    smallest = order[sizes[order].argmin()]
    return np.isin(keys, groups[chosen or [smallest]])


def _shuffle_groups(keys: Keys) -> tuple[Keys, NDArray[np.int64]]:
    """Return the distinct row hashes and the number of rows with each, shuffled with a fixed seed."""
    groups, first_rows, sizes = np.unique(keys, return_index=True, return_counts=True)
    order = np.argsort(first_rows)[np.random.default_rng(0).permutation(len(groups))]
    return groups[order], sizes[order]


def _apply_split(
    request: SplitRequest, is_held_out: NDArray[np.bool_], leaks: NDArray[np.bool_]
) -> HeldOutSplit:
    """Split the examples by `is_held_out`, and drop `leaks`, the rows that another dataset holds out."""
    examples, notes, held_out = request.examples, [], None
    if request.num_held_out:
        held_out = examples.select(np.flatnonzero(is_held_out))
        held_out.dropped_lengths = held_out.dropped_lengths[:0]
        if request.window:  # the same held-out rows must have the same hash, however many rows were read
            held_out.fingerprint = hashlib.sha256(held_out.compute_token_digests().tobytes()).hexdigest()
        noun = "examples" if request.splits else "rows"
        notes.append(f"{len(held_out):,} {noun} held out by {request.key}")
    if leaks.any():
        holder = "evaluation" if request.window else "another source"
        notes.append(f"{leaks.sum():,} rows are not trained on, since {holder} holds them out")
    train = np.flatnonzero(~(is_held_out | leaks))
    return HeldOutSplit(examples if len(train) == len(examples) else examples.select(train), held_out, notes)
