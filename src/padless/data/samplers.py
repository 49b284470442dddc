"""Which examples share a step. The order depends on the seed, the epoch and the lengths alone."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from padless.config import SamplerConfig, validate

MAX_DEFAULT_BUCKETS = 128
Indices = NDArray[np.int64]


class Sampler:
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


class Shuffled(Sampler):
    def __str__(self) -> str:
        return f"shuffled (seed {self.seed})"

    def order(self, rng: np.random.Generator) -> list[Indices]:
        return self.cut(rng.permutation(len(self.lengths)))


class Bucketed(Sampler):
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


def make_sampler(cfg: SamplerConfig, lengths: ArrayLike, batch_size: int) -> Sampler:
    validate(cfg, "sampler.")
    if cfg.name == "bucketed":
        return Bucketed(lengths, batch_size, cfg.seed, cfg.num_buckets)
    return (Shuffled if cfg.name == "shuffled" else Sampler)(lengths, batch_size, cfg.seed)
