"""Tokenised examples on disk, as flat arrays that are memory-mapped, and the cache that holds them.

With the cache, a dataset is tokenised only once for all ranks and all runs of a sweep.
"""

import copy
import hashlib
import json
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from padless.batch import Example, Sequence
from padless.chat.fields import VerbatimFloat, normalise_name
from padless.errors import UserError
from padless.images.identity import join_image_ids, split_image_ids
from padless.images.table import ImageTable, files_are_unchanged
from padless.paths import cache_folder, digest_files, write_folders_atomically
from padless.terminal import show_progress

# Each file's name and `array` type code. An `*_offsets` array is 0 followed by the end of each item.
# Checkpoints store a hash of these files in this order, so their format and order must not change.
ARRAYS = {
    "tokens": "i",  # an image's token is the complement (~) of its index in that image
    "loss_mask": "B",  # per token
    "token_offsets": "q",  # per sequence, into `tokens`
    "prompt_lengths": "i",  # per sequence
    "sequence_offsets": "q",  # per example, into the sequences
    "lengths": "q",  # per example: the length of its longest sequence
    "records": "B",  # JSON: the prompt and the columns of each example, if a reward or a loss reads them
    "record_offsets": "q",
    "dropped_lengths": "q",  # per row that was dropped for its length
    "details": "B",  # JSON: an RL prompt's dialogue, or else the record that `records` does not have
    "detail_offsets": "q",
    "message_digests": "Q",  # per example: `Dialogue.digest`, to find duplicate rows
    "image_starts": "q",  # per occurrence of an image: where in `tokens` its first token is
    "image_keys": "q",  # per occurrence of an image
}
_NOT_IN_FINGERPRINT = ("dropped_lengths", "details", "detail_offsets", "message_digests", "image_starts")
_METADATA_FILE = "metadata.json"

Record = tuple[Any, dict[str, Any]]  # `Example.prompt` and `Example.row`
ReportFn = Callable[[float, str], None]  # takes the fraction that is done, and a detail such as "1,200 rows"


def short_digest(text: str) -> int:
    """Return a 64-bit hash of the text that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest())


class ExampleWriter:
    """Appends examples to the files in a folder, keeping in memory only those since the last `flush`.

    Set `fingerprint_records` if a loss reads other columns, such as KTO's labels. The dataset's hash then
    covers those columns too, so that resuming a run notices a change in them. Examples after the first
    `limit` are not stored.
    """

    def __init__(self, folder: Path, fingerprint_records: bool = False, limit: int | None = None) -> None:
        self._folder, self._fingerprint_records = folder, fingerprint_records
        self._limit, self.num_examples = limit, 0
        self._arrays = {
            name: array(code, [0] if name.endswith("offsets") else []) for name, code in ARRAYS.items()
        }
        self._num_sequences = self._num_tokens = self._record_bytes = self._detail_bytes = 0
        self._to_json = json.JSONEncoder(default=str).encode

    @property
    def is_full(self) -> bool:
        return self.num_examples == self._limit

    def add(
        self,
        sequences: list[list[list[int]]],
        length: int,
        record: Record | None,
        dialogue: dict[str, Any] | None,
        message_digest: int = 0,
        has_images: bool = False,
    ) -> None:
        """Add one example. Each sequence is a list of token-id lists: [context, reply, context, reply, ...].

        The loss mask is 1 on the replies. Without a `record`, the example shares the previous one's, so that
        a split text's other columns are stored only once.
        """
        if self.is_full:
            return
        self.num_examples += 1
        arrays = self._arrays
        for spans in sequences:
            for index, span in enumerate(spans):
                arrays["tokens"].fromlist(self._split_off_keys(span) if has_images else span)
                arrays["loss_mask"].frombytes((b"\1" if index % 2 else b"\0") * len(span))
                self._num_tokens += len(span)
            arrays["token_offsets"].append(self._num_tokens)
            arrays["prompt_lengths"].append(len(spans[0]))
        details = b""
        if record:
            floats = {key: value.text for key, value in record[1].items() if isinstance(value, VerbatimFloat)}
            details = self._to_json([*record, floats]).encode()
        is_prompt_only = len(sequences[0]) == 1  # an RL prompt, whose record the rewards read
        if self._fingerprint_records or is_prompt_only:
            arrays["records"].frombytes(details)
            self._record_bytes += len(details)
            details = self._to_json(dialogue).encode() if dialogue else b""
        arrays["details"].frombytes(details)
        self._detail_bytes += len(details)
        self._num_sequences += len(sequences)
        arrays["sequence_offsets"].append(self._num_sequences)
        arrays["record_offsets"].append(self._record_bytes)
        arrays["detail_offsets"].append(self._detail_bytes)
        arrays["lengths"].append(length)
        arrays["message_digests"].append(message_digest)

    def _split_off_keys(self, span: list[int]) -> list[int]:
        """Record the keys of the next span's images, and return its ids without them, which fit int32."""
        ids = np.array(span, np.int64)
        positions = np.flatnonzero(ids < 0)
        keys, indices = split_image_ids(ids[positions])
        self._arrays["image_starts"].fromlist((self._num_tokens + positions[indices == 0]).tolist())
        self._arrays["image_keys"].fromlist(keys[indices == 0].tolist())
        ids[positions] = ~indices
        return ids.tolist()

    def add_dropped(self, length: int) -> None:
        """Record the length of a row that is too long to be stored."""
        self._arrays["dropped_lengths"].append(length)

    def flush(self) -> None:
        for name, values in self._arrays.items():
            with (self._folder / name).open("ab") as file:
                values.tofile(file)
            del values[:]

    def finish(self, **metadata: Any) -> None:
        """Flush, and write `metadata.json` with the given values, a hash of the data and each file's size."""
        self.flush()
        sizes = metadata["sizes"] = {file.name: file.stat().st_size for file in self._folder.iterdir()}
        skipped = _NOT_IN_FINGERPRINT if sizes["image_keys"] else (*_NOT_IN_FINGERPRINT, "image_keys")
        metadata["digest"] = digest_files(self._folder / name for name in ARRAYS if name not in skipped)
        if sizes["image_keys"]:  # the processor's settings change the pixels, even where the tokens stay
            settings = json.dumps([metadata["digest"], metadata["image_kwargs"]], sort_keys=True)
            metadata["digest"] = hashlib.sha256(settings.encode()).hexdigest()
        (self._folder / _METADATA_FILE).write_text(json.dumps(metadata))


def is_complete(folder: Path) -> bool:
    """Return whether the folder holds finished examples, whole, and made from today's image files."""
    try:
        metadata = json.loads((folder / _METADATA_FILE).read_text())
        is_whole = all((folder / name).stat().st_size == size for name, size in metadata["sizes"].items())
        return is_whole and (not metadata.get("num_images") or files_are_unchanged(folder))
    except (OSError, ValueError):
        return False


class Examples:
    """A dataset of tokenised examples, read from a folder that `ExampleWriter` wrote, or empty without one.

    Attributes:
        lengths: the number of tokens in each example's longest sequence, by which samplers sort.
        dropped_lengths: the lengths of the rows that were dropped as too long.
        fingerprint: a hash of the content, which must match the checkpoint's when a run resumes.
        metadata: the number of rows read, the columns used, the dropped rows and notes to print at start-up.
        image_table: the files of the examples' images, if they have any.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self.metadata: dict[str, Any] = json.loads((folder / _METADATA_FILE).read_text()) if folder else {}
        self._arrays: dict[str, NDArray[Any]] = {
            name: np.asarray(np.memmap(folder / name, code, "r"))
            if folder and self.metadata["sizes"][name]  # an empty file cannot be mapped
            else np.zeros(0, code)
            for name, code in ARRAYS.items()
        }
        self.lengths: NDArray[np.int64] = np.array(self._arrays["lengths"])
        self.dropped_lengths: NDArray[np.int64] = np.array(self._arrays["dropped_lengths"])
        self.fingerprint: str = self.metadata.get("digest", "")
        self._stored_indices = np.arange(len(self.lengths))
        self._source = ""
        self.image_table = ImageTable(folder) if folder and self.metadata.get("num_images") else None

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Example:
        index = range(len(self))[index]
        stored = self._stored_indices[index]
        first, end = self._arrays["sequence_offsets"][stored : stored + 2]
        sequences = tuple(map(self._read_sequence, range(first, end)))
        record = self._read_json("records", "record_offsets", stored)
        if not record:  # go back to the last example that has details, since a split text's share them
            offsets = self._arrays["detail_offsets"]
            stored = np.searchsorted(offsets, offsets[stored + 1]) - 1
        details = self._read_json("details", "detail_offsets", stored)
        prompt, values, spellings = record or details
        values |= {key: VerbatimFloat(text) for key, text in spellings.items()}
        row = dict.fromkeys(self.metadata["row_columns"]) | values
        row = {normalise_name(key): value for key, value in row.items()} | row
        return Example(index, sequences, prompt, row, details if record else None, self._source)

    @property
    def has_images(self) -> bool:
        """Whether any example of the dataset has an image. A view from `select` answers for all of them."""
        return bool(len(self._arrays["image_keys"]))

    @property
    def is_partial(self) -> bool:
        """Whether reading stopped at a limit, so that the dataset may have more examples than these."""
        return bool(self.metadata.get("is_partial"))

    @property
    def message_digests(self) -> NDArray[np.uint64]:
        """A hash of each example's messages before any templating. Duplicate rows have equal hashes."""
        return self._arrays["message_digests"][self._stored_indices]

    def compute_token_digests(self) -> NDArray[np.uint64]:
        """Return a hash of each example's tokens, without the cost of building `Example` objects."""
        if not len(self):
            return np.zeros(0, np.uint64)
        tokens, keys = self._arrays["tokens"].data, self._arrays["image_keys"].data
        bounds = self._arrays["token_offsets"][self._arrays["sequence_offsets"]]
        contents: Iterator[Any] = (tokens[i:j] for i, j in pairwise(bounds.tolist()))
        if self.has_images:
            key_bounds = pairwise(np.searchsorted(self._arrays["image_starts"], bounds).tolist())
            contents = (b"".join([ids, keys[i:j]]) for ids, (i, j) in zip(contents, key_bounds))
        digests = (hashlib.blake2b(content, digest_size=8).digest() for content in contents)
        return np.frombuffer(b"".join(digests), np.uint64)[self._stored_indices]

    def tag(self, source: str) -> "Examples":
        """Return a view of this dataset whose examples record `source` as their dataset's name."""
        view = copy.copy(self)
        view._source = source
        return view

    def select(self, indices: NDArray[np.int64]) -> "Examples":
        """Return a view of the examples at `indices`. Its `fingerprint` hash also covers the indices."""
        view = copy.copy(self)
        view._stored_indices, view.lengths = self._stored_indices[indices], self.lengths[indices]
        view.fingerprint = hashlib.sha256(self.fingerprint.encode() + indices.tobytes()).hexdigest()
        return view

    def _read_json(self, name: str, offsets: str, stored: int) -> Any:
        start, end = self._arrays[offsets][stored : stored + 2]
        return json.loads(self._arrays[name][start:end].tobytes()) if start < end else None

    def _read_sequence(self, index: int) -> Sequence:
        start, end = self._arrays["token_offsets"][index : index + 2]
        prompt_length = int(self._arrays["prompt_lengths"][index])
        mask = self._arrays["loss_mask"][start + prompt_length : end].astype(bool)
        tokens = self._arrays["tokens"][start:end].astype(np.int64)
        if self.has_images:
            positions = np.flatnonzero(tokens < 0)
            occurrences = np.searchsorted(self._arrays["image_starts"], start + positions, "right") - 1
            tokens[positions] = join_image_ids(self._arrays["image_keys"][occurrences], ~tokens[positions])
        return Sequence(tokens, prompt_length, None if mask.all() else mask)


class ConcatExamples:
    """Several datasets concatenated. An example's `source` and `index` still refer to its own dataset."""

    def __init__(self, datasets: list[Examples]) -> None:
        self._datasets, self._starts = datasets, list(accumulate(map(len, datasets), initial=0))
        empty = np.zeros(0, np.int64)
        self.lengths: NDArray[np.int64] = np.concatenate([empty, *(dataset.lengths for dataset in datasets)])
        self.dropped_lengths = np.concatenate([empty, *(dataset.dropped_lengths for dataset in datasets)])

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def has_images(self) -> bool:
        return any(dataset.has_images for dataset in self._datasets)

    def __iter__(self) -> Iterator[Example]:
        return chain.from_iterable(self._datasets)

    def __getitem__(self, index: int) -> Example:
        index = range(len(self))[index]
        which = bisect_right(self._starts, index) - 1
        return self._datasets[which][index - self._starts[which]]


def get_or_build(settings: Any, name: str, build: Callable[[Path, ReportFn], None]) -> Path:
    """Return the cached folder of examples for these settings, calling `build` to fill it if there is none.

    One process builds under a file lock while the others wait. The main rank shows the progress under `name`.
    """
    root = cache_folder("data")
    key = json.dumps([settings, _digest_code()], sort_keys=True, default=str)
    folder = root / hashlib.sha256(key.encode()).hexdigest()[:32]
    if is_complete(folder):
        return folder
    progress = _ProgressFile(folder.with_suffix(".progress"))
    try:
        root.mkdir(parents=True, exist_ok=True)
        with show_progress(f"Tokenising {name}", progress.read), FileLock(folder.with_suffix(".lock")):
            try:
                if not is_complete(folder):  # another process may have built it while this one waited
                    with write_folders_atomically(folder) as (draft,):
                        build(draft, progress.write)
            finally:
                progress.path.unlink(missing_ok=True)
    except OSError as error:
        message = f"Cannot write the data cache in {root}: {error.strerror}. Set PADLESS_CACHE."
        raise UserError(message) from error
    return folder


class _ProgressFile:
    """Shares tokenisation progress through a file: the rank that tokenises may not be the one that prints."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._last: tuple[float | None, str] = (None, "")

    def write(self, fraction: float, detail: str) -> None:
        self.path.write_text(json.dumps([fraction, detail]))

    def read(self) -> tuple[float | None, str]:
        """Return the latest progress, or the previous one if the file is missing or being rewritten."""
        with suppress(OSError, ValueError):
            self._last = tuple(json.loads(self.path.read_text()))
        return self._last


@cache
def _digest_code() -> str:
    """Hash the code that tokenises, so that an edit or an upgrade never reuses stale tokens."""
    package = Path(__file__).parents[1]
    return digest_files(
        sorted(file for name in ("data", "chat", "images") for file in package.glob(f"{name}/*.py"))
    )
