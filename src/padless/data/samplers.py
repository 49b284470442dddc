"""Which examples share a step. The order depends on the seed, the epoch and the lengths alone."""

import zlib
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from padless.config import SamplerConfig, validate

MAX_DEFAULT_BUCKETS = 128
Indices = NDArray[np.int64]


class BatchSampler:
    """File order. Subclasses change an epoch's `order`."""

    def __init__(self, lengths: ArrayLike, batch_size: int, seed: int) -> None:
        self.lengths = np.asarray(lengths)
        self.size = len(self.lengths)  # examples an epoch
        self.batch_size = batch_size
        self.seed = seed
        self._epoch = -1
        self._batches: list[Indices] = []

    def __len__(self) -> int:
        """Batches an epoch, the short one included."""
        return -(-self.size // self.batch_size)

    def __str__(self) -> str:
        return "sequential"

    def batch(self, number: int) -> list[int]:
        """The examples of batch `number`, counted from 0 across epochs."""
        if number < 0 or not len(self):
            raise IndexError(f"There is no batch {number} of {len(self.lengths)} examples.")
        epoch, position = divmod(number, len(self))
        if epoch != self._epoch:
            self._epoch, self._batches = epoch, self.batches(epoch)
        return self._batches[position].tolist()

    def batches(self, epoch: int) -> list[Indices]:
        return self.order(np.random.default_rng([self.seed, epoch]))

    def order(self, rng: np.random.Generator) -> list[Indices]:
        return self.cut(np.arange(len(self.lengths)))

    def cut(self, indices: Indices) -> list[Indices]:
        return [indices[start : start + self.batch_size] for start in range(0, len(indices), self.batch_size)]


class ShuffledSampler(BatchSampler):
    def __str__(self) -> str:
        return f"shuffled (seed {self.seed})"

    def order(self, rng: np.random.Generator) -> list[Indices]:
        return self.cut(rng.permutation(len(self.lengths)))


class BucketedSampler(BatchSampler):
    """Batches of like lengths, in random order."""

    def __init__(self, lengths: ArrayLike, batch_size: int, seed: int, num_buckets: int | None) -> None:
        super().__init__(lengths, batch_size, seed)
        default = min(len(self.lengths) // batch_size, MAX_DEFAULT_BUCKETS)
        self.num_buckets = max(1, min(num_buckets or default, len(self)))

    def __str__(self) -> str:
        return f"bucketed (seed {self.seed}, {self.num_buckets} bucket{'s' * (self.num_buckets > 1)})"

    def order(self, rng: np.random.Generator) -> list[Indices]:
        shuffled = rng.permutation(len(self.lengths))  # so that ties in length break afresh
        by_length = shuffled[np.argsort(self.lengths[shuffled], kind="stable")]
        # Buckets hold whole batches, or a batch would straddle two. The spare batches go to the first
        # buckets and the short batch to the last, because the longest lengths lie furthest apart.
        sizes = [len(part) * self.batch_size for part in np.array_split(range(len(self)), self.num_buckets)]
        buckets = np.split(by_length, np.cumsum(sizes)[:-1])
        batches = [batch for bucket in buckets for batch in self.cut(rng.permutation(bucket))]
        return [batches[number] for number in rng.permutation(len(batches))]


def make_sampler(cfg: SamplerConfig, lengths: ArrayLike, batch_size: int) -> BatchSampler:
    validate(cfg, "sampler.")
    if cfg.name == "bucketed":
        return BucketedSampler(lengths, batch_size, cfg.seed, cfg.num_buckets)
    return (ShuffledSampler if cfg.name == "shuffled" else BatchSampler)(lengths, batch_size, cfg.seed)


# MERGED: Drawing from several sources by weight.
# MERGED: The draws are one endless stream. A source's k-th falls at time (k + 1/2) / its weight, so any stretch of the
# MERGED: stream has the sources in proportion, and any epoch can be worked out without those before it.


class _WeightedSource(NamedTuple):
    name: str
    start: int  # of its rows among all
    size: int
    weight: float


class MixSampler(BatchSampler):
    """An epoch is as many draws as the sources have rows. Each source goes through its own rows in passes."""

    def __init__(
        self,
        cfg: SamplerConfig,
        lengths: dict[str, NDArray[np.int64]],
        weights: dict[str, float | None],
        batch_size: int,
    ) -> None:
        """A missing weight is 1. If none is above 0, a source that has none weighs as much as it has rows."""
        super().__init__(np.concatenate(list(lengths.values())), batch_size, cfg.seed)
        self._cfg, self._sources, start = cfg, list[_WeightedSource](), 0
        by_size = not any(weights[name] for name in lengths)
        for name, own in lengths.items():
            given = weights[name]
            if weight := given if given is not None else len(own) if by_size else 1:
                self._sources.append(_WeightedSource(name, start, len(own), weight))
            start += len(own)
        self.size, total = (sum(getattr(each, key) for each in self._sources) for key in ("size", "weight"))
        self.shares = dict.fromkeys(lengths, 0.0) | {each.name: each.weight / total for each in self._sources}

    def __str__(self) -> str:
        return self._cfg.name + f" (seed {self.seed})" * (self._cfg.name != "sequential")

    def batches(self, epoch: int) -> list[Indices]:
        which, counts = self._stream(epoch * self.size)
        rows = np.empty(self.size, np.int64)
        for number, source in enumerate(self._sources):
            rows[which == number] = source.start + self._rows(source, counts[which == number])
        if self._cfg.name != "bucketed":
            return self.cut(rows)
        # Sorting a stretch in which a small source comes round often would fill a batch with copies of a row.
        one_pass = round(min(each.size / self.shares[each.name] for each in self._sources))
        stretch = (
            self.size if one_pass >= self.size else max(one_pass // self.batch_size, 1) * self.batch_size
        )
        rng = np.random.default_rng([self.seed, epoch])
        return [
            some[places]
            for some in np.split(rows, range(stretch, self.size, stretch))
            for places in make_sampler(self._cfg, self.lengths[some], self.batch_size).order(rng)
        ]

    def _stream(self, first: int) -> tuple[Indices, Indices]:
        """An epoch's draws from the `first`: each one's source, and how often that was drawn before."""
        slack = len(self._sources) + 1  # a source is never so many draws from its share
        shares = [self.shares[each.name] for each in self._sources]
        starts = [max(int(first * share) - slack, 0) for share in shares]
        counts = [
            np.arange(start, int((first + self.size) * share) + slack) for start, share in zip(starts, shares)
        ]
        times = np.concatenate([(own + 0.5) / each.weight for own, each in zip(counts, self._sources)])
        taken = np.argsort(times, kind="stable")[first - sum(starts) :][: self.size]
        return np.repeat(range(len(counts)), list(map(len, counts)))[taken], np.concatenate(counts)[taken]

    def _rows(self, source: _WeightedSource, counts: Indices) -> Indices:
        """`counts` rise by one. A source's order does not depend on the others, or on the weights."""
        if self._cfg.name == "sequential" or not len(counts):
            return counts % source.size
        first, last = counts[[0, -1]] // source.size
        salt = zlib.crc32(source.name.encode())
        passes = [
            np.random.default_rng([self.seed, salt, number]).permutation(source.size)
            for number in range(first, last + 1)
        ]
        return np.concatenate(passes)[counts - first * source.size]
