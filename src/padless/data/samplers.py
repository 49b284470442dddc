"""Batch samplers, which choose the examples of each step.

A batch depends only on the seed, the batch's index and the examples' lengths, so a checkpoint needs no
sampler state.
"""

import zlib
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from padless.config import SamplerConfig, validate

MAX_DEFAULT_BUCKETS = 128
Indices = NDArray[np.int64]


class BatchSampler:
    """Batches examples in file order. Subclasses override `draw_batches` for another order."""

    def __init__(self, lengths: ArrayLike, batch_size: int, seed: int) -> None:
        self.lengths = np.asarray(lengths)
        self.size = len(self.lengths)  # examples per epoch
        self.batch_size = batch_size
        self.seed = seed
        self._epoch = -1
        self._batches: list[Indices] = []

    def __len__(self) -> int:
        """Return the number of batches per epoch, of which one may be short."""
        return -(-self.size // self.batch_size)

    def __str__(self) -> str:
        return "sequential"

    def batch(self, number: int) -> list[int]:
        """Return the example indices of batch `number`, which counts from 0 across epochs."""
        if number < 0 or not len(self):
            raise IndexError(f"Batch {number} does not exist in a dataset of {len(self.lengths)} examples.")
        epoch, position = divmod(number, len(self))
        if epoch != self._epoch:
            self._epoch, self._batches = epoch, self._build_epoch(epoch)
        return self._batches[position].tolist()

    def draw_batches(self, rng: np.random.Generator) -> list[Indices]:
        """Return one epoch's batches, each as an array of example indices."""
        return self._split_into_batches(np.arange(len(self.lengths)))

    def _build_epoch(self, epoch: int) -> list[Indices]:
        return self.draw_batches(np.random.default_rng([self.seed, epoch]))

    def _split_into_batches(self, indices: Indices) -> list[Indices]:
        return [indices[start : start + self.batch_size] for start in range(0, len(indices), self.batch_size)]


class ShuffledSampler(BatchSampler):
    """Batches examples in a new random order every epoch, within consecutive windows if `window` is set."""

    def __init__(self, lengths: ArrayLike, batch_size: int, seed: int, window: int | None) -> None:
        super().__init__(lengths, batch_size, seed)
        self.window = window

    def __str__(self) -> str:
        return f"shuffled (seed {self.seed}{f', {self.window:,} at a time' if self.window else ''})"

    def draw_batches(self, rng: np.random.Generator) -> list[Indices]:
        return self._split_into_batches(_shuffle(len(self.lengths), self.window, rng))


def _shuffle(size: int, window: int | None, rng: np.random.Generator) -> Indices:
    """Permute `range(size)` within each window. A full window's order does not depend on `size`."""
    if not window:
        return rng.permutation(size)
    return np.concatenate([n + rng.permutation(min(window, size - n)) for n in range(0, size, window)])


class BucketedSampler(BatchSampler):
    """Batches examples of similar length together, and shuffles the batches."""

    def __init__(self, lengths: ArrayLike, batch_size: int, seed: int, num_buckets: int | None) -> None:
        super().__init__(lengths, batch_size, seed)
        default = min(len(self.lengths) // batch_size, MAX_DEFAULT_BUCKETS)
        self.num_buckets = max(1, min(num_buckets or default, len(self)))

    def __str__(self) -> str:
        noun = "bucket" if self.num_buckets == 1 else "buckets"
        return f"bucketed (seed {self.seed}, {self.num_buckets} {noun})"

    def draw_batches(self, rng: np.random.Generator) -> list[Indices]:
        shuffled = rng.permutation(len(self.lengths))  # so that ties in length break differently each epoch
        by_length = shuffled[np.argsort(self.lengths[shuffled], kind="stable")]
        # Each bucket holds a whole number of batches, so that no batch mixes two buckets. The last bucket is
        # the smallest, because the longest examples differ most in length.
        sizes = [len(part) * self.batch_size for part in np.array_split(range(len(self)), self.num_buckets)]
        buckets = np.split(by_length, np.cumsum(sizes)[:-1])
        batches = [batch for bucket in buckets for batch in self._split_into_batches(rng.permutation(bucket))]
        return [batches[number] for number in rng.permutation(len(batches))]


def make_sampler(
    cfg: SamplerConfig, lengths: ArrayLike, batch_size: int, window: int | None = None
) -> BatchSampler:
    """Build the sampler that `cfg.name` selects, for a single dataset with these example lengths."""
    validate(cfg, "sampler.")
    if cfg.name == "bucketed":
        return BucketedSampler(lengths, batch_size, cfg.seed, cfg.num_buckets)
    if cfg.name == "shuffled":
        return ShuffledSampler(lengths, batch_size, cfg.seed, window)
    return BatchSampler(lengths, batch_size, cfg.seed)


class _WeightedSource(NamedTuple):
    name: str
    start: int  # the index of its first example in the concatenated dataset
    size: int
    weight: float


class MixSampler(BatchSampler):
    """Samples from several datasets in proportion to their weights. Each cycles through its own examples.

    The datasets are interleaved in one endless stream, by sorting each one's k-th example at (k + 1/2) /
    weight. So any part of the stream has them in proportion, and any epoch can be computed without the
    earlier ones. An epoch is as long as all datasets of nonzero weight together.

    A weight of None counts as 1. If no dataset has a positive weight, None counts as the dataset's size.
    """

    def __init__(
        self,
        cfg: SamplerConfig,
        lengths: dict[str, NDArray[np.int64]],
        weights: dict[str, float | None],
        batch_size: int,
        windows: dict[str, int | None] | None = None,
    ) -> None:
        super().__init__(np.concatenate(list(lengths.values())), batch_size, cfg.seed)
        self._cfg, self._windows = cfg, windows or {}
        self._sources: list[_WeightedSource] = []
        weigh_by_size = not any(weights[name] for name in lengths)
        start = 0
        for name, source_lengths in lengths.items():
            size, weight = len(source_lengths), weights[name]
            if weight is None:
                weight = size if weigh_by_size else 1
            if weight:
                self._sources.append(_WeightedSource(name, start, size, weight))
            start += size
        self.size = sum(source.size for source in self._sources)
        total = sum(source.weight for source in self._sources)
        self.shares = dict.fromkeys(lengths, 0.0)
        self.shares |= {source.name: source.weight / total for source in self._sources}

    def __str__(self) -> str:
        return "sequential" if self._cfg.name == "sequential" else f"{self._cfg.name} (seed {self.seed})"

    def _build_epoch(self, epoch: int) -> list[Indices]:
        source_ids, draw_numbers = self._schedule_draws(epoch * self.size)
        indices = np.empty(self.size, np.int64)
        for source_id, source in enumerate(self._sources):
            mask = source_ids == source_id
            indices[mask] = source.start + self._pick_examples(source, draw_numbers[mask])
        if self._cfg.name != "bucketed":
            return self._split_into_batches(indices)
        # Bucket within chunks so short that no dataset cycles twice. Otherwise sorting by length would put
        # the repeats of one row into the same batch.
        one_pass = round(min(source.size / self.shares[source.name] for source in self._sources))
        whole_batches = max(one_pass // self.batch_size, 1) * self.batch_size
        span_size = self.size if one_pass >= self.size else whole_batches
        rng = np.random.default_rng([self.seed, epoch])
        return [
            span[batch]
            for span in np.split(indices, range(span_size, self.size, span_size))
            for batch in make_sampler(self._cfg, self.lengths[span], self.batch_size).draw_batches(rng)
        ]

    def _schedule_draws(self, first: int) -> tuple[Indices, Indices]:
        """Interleave the datasets for the epoch that starts at position `first` of the endless stream.

        Return, for each position, which dataset fills it and how many examples that dataset has given before.
        """
        slack = len(self._sources) + 1  # a source is always fewer draws than this from its exact share
        shares = [self.shares[source.name] for source in self._sources]
        starts = [max(int(first * share) - slack, 0) for share in shares]
        numbers = [
            np.arange(start, int((first + self.size) * share) + slack) for start, share in zip(starts, shares)
        ]
        times = np.concatenate([(k + 0.5) / source.weight for k, source in zip(numbers, self._sources)])
        order = np.argsort(times, kind="stable")[first - sum(starts) :][: self.size]
        return np.repeat(range(len(numbers)), list(map(len, numbers)))[order], np.concatenate(numbers)[order]

    def _pick_examples(self, source: _WeightedSource, draw_numbers: Indices) -> Indices:
        """Return the row indices of the k-th examples sampled from one dataset, for each k in `draw_numbers`.

        Unless the sampler is sequential, the dataset is reshuffled each time it runs out, with a seed that
        does not depend on the other datasets.
        """
        if self._cfg.name == "sequential" or not len(draw_numbers):
            return draw_numbers % source.size
        first_pass, last_pass = draw_numbers[[0, -1]] // source.size
        salt, window = zlib.crc32(source.name.encode()), self._windows.get(source.name)
        permutations = [
            _shuffle(source.size, window, np.random.default_rng([self.seed, salt, number]))
            for number in range(first_pass, last_pass + 1)
        ]
        return np.concatenate(permutations)[draw_numbers - first_pass * source.size]
