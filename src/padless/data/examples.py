"""Tokenised examples on disk: flat arrays that every rank and job maps into memory."""

import copy
import hashlib
import json
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padless.batch import Example, Sequence
from padless.chat.fields import VerbatimFloat, normalise_name
from padless.paths import digest_files

# Each file's type code. An `*_offsets` array starts with 0 and has one more entry than there are items.
ARRAYS = {
    "tokens": "i",
    "supervised": "B",  # one a token
    "token_offsets": "q",  # where each sequence starts
    "prompt_lengths": "i",  # one a sequence
    "sequence_offsets": "q",  # each example's first sequence
    "lengths": "q",  # each example's longest sequence
    "records": "B",  # JSON: each example's prompt and columns, for rewards
    "record_offsets": "q",
    "dropped_lengths": "q",
    "details": "B",  # JSON: a prompt's whole dialogue, or the prompt and columns of a reply or a pair
    "detail_offsets": "q",
    "message_digests": "Q",  # one an example: of its messages as the data has them, to find copies of a row
}
# A checkpoint knows its training data by a digest of the others.
_NOT_IN_FINGERPRINT = ("dropped_lengths", "details", "detail_offsets", "message_digests")
Record = tuple[Any, dict[str, Any]]


def short_digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest())


class ExampleWriter:
    """Appends examples to a folder, holding only what came since the last `flush`."""

    def __init__(self, folder: Path, records_count: bool = False) -> None:
        """Where `records_count`, a loss reads the rows' columns, and so they are in the fingerprint."""
        self.folder, self.records_count = folder, records_count
        self.arrays = {name: array(code, [0] * name.endswith("offsets")) for name, code in ARRAYS.items()}
        self.examples = self.sequences = self.tokens = self.record_bytes = self.detail_bytes = 0
        self._to_json = json.JSONEncoder(default=str).encode

    def add(
        self,
        sequences: list[list[list[int]]],
        length: int,
        record: Record,
        dialogue: dict[str, Any] | None,
        message_digest: int = 0,
    ) -> None:
        """A sequence is given in pieces, of which the second, the fourth and so on are supervised."""
        arrays = self.arrays
        for pieces in sequences:
            for number, piece in enumerate(pieces):
                arrays["tokens"].fromlist(piece)
                arrays["supervised"].frombytes((b"\1" if number % 2 else b"\0") * len(piece))
                self.tokens += len(piece)
            arrays["token_offsets"].append(self.tokens)
            arrays["prompt_lengths"].append(len(pieces[0]))
        spellings = {key: value.text for key, value in record[1].items() if isinstance(value, VerbatimFloat)}
        details = self._to_json([*record, spellings]).encode()
        if self.records_count or len(sequences[0]) == 1:  # rewards read the record of a prompt alone
            arrays["records"].frombytes(details)
            self.record_bytes += len(details)
            details = self._to_json(dialogue).encode() if dialogue else b""
        arrays["details"].frombytes(details)
        self.detail_bytes += len(details)
        self.examples += 1
        self.sequences += len(sequences)
        arrays["sequence_offsets"].append(self.sequences)
        arrays["record_offsets"].append(self.record_bytes)
        arrays["detail_offsets"].append(self.detail_bytes)
        arrays["lengths"].append(length)
        arrays["message_digests"].append(message_digest)

    def drop(self, length: int) -> None:
        self.arrays["dropped_lengths"].append(length)

    def flush(self) -> None:
        for name, values in self.arrays.items():
            with (self.folder / name).open("ab") as file:
                values.tofile(file)
            del values[:]

    def finish(self, **facts: Any) -> None:
        self.flush()
        facts["digest"] = digest_files(
            self.folder / name for name in ARRAYS if name not in _NOT_IN_FINGERPRINT
        )
        facts["sizes"] = {name: (self.folder / name).stat().st_size for name in ARRAYS}
        (self.folder / "facts.json").write_text(json.dumps(facts))


def is_complete(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / "facts.json").read_text())["sizes"]
        return all((folder / name).stat().st_size == sizes[name] for name in ARRAYS)
    except (OSError, ValueError):
        return False


class Examples:
    """One split. Without a folder it is empty."""

    def __init__(self, folder: Path | None = None) -> None:
        self.metadata: dict[str, Any] = json.loads((folder / "facts.json").read_text()) if folder else {}
        self._arrays: dict[str, NDArray[Any]] = {
            name: np.asarray(np.memmap(folder / name, code, "r"))
            if folder and self.metadata["sizes"][name]  # an empty file cannot be mapped
            else np.zeros(0, code)
            for name, code in ARRAYS.items()
        }
        self.lengths: NDArray[np.int64] = np.array(self._arrays["lengths"])  # the sampler's key
        self.dropped_lengths: NDArray[np.int64] = np.array(self._arrays["dropped_lengths"])
        self.fingerprint: str = self.metadata.get("digest", "")
        self._stored, self._source = np.arange(len(self.lengths)), ""

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Example:
        index = range(len(self))[index]
        stored = self._stored[index]
        sequences = tuple(map(self._sequence, range(*self._arrays["sequence_offsets"][stored : stored + 2])))
        record = self._json("records", "record_offsets", stored)
        details = self._json("details", "detail_offsets", stored)
        prompt, values, spellings = record or details
        values |= {key: VerbatimFloat(text) for key, text in spellings.items()}
        row = dict.fromkeys(self.metadata["row_columns"]) | values
        row = {normalise_name(key): value for key, value in row.items()} | row
        return Example(index, sequences, prompt, row, details if record else None, self._source)

    @property
    def message_digests(self) -> NDArray[np.uint64]:
        return self._arrays["message_digests"][self._stored]

    def named(self, source: str) -> "Examples":
        named = copy.copy(self)
        named._source = source
        return named

    def select(self, indices: NDArray[np.int64]) -> "Examples":
        """These examples as a split of their own."""
        part = copy.copy(self)
        part._stored, part.lengths = self._stored[indices], self.lengths[indices]
        part.fingerprint = hashlib.sha256(self.fingerprint.encode() + indices.tobytes()).hexdigest()
        return part

    def _json(self, name: str, offsets: str, stored: int) -> Any:
        start, end = self._arrays[offsets][stored : stored + 2]
        return json.loads(self._arrays[name][start:end].tobytes()) if start < end else None

    def _sequence(self, number: int) -> Sequence:
        start, end = self._arrays["token_offsets"][number : number + 2]
        prompt_length = int(self._arrays["prompt_lengths"][number])
        mask = self._arrays["supervised"][start + prompt_length : end].astype(bool)
        return Sequence(self._arrays["tokens"][start:end].copy(), prompt_length, None if mask.all() else mask)


class ConcatExamples:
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
