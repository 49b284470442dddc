"""Drawing from several sources by weight.

The draws are one endless stream. A source's k-th falls at time (k + 1/2) / its weight, so any stretch of the
stream has the sources in proportion, and any epoch can be worked out without those before it.
"""

import zlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from padless.config import SamplerConfig
from padless.data.samplers import Indices, Sampler, make_sampler


class Drawn(NamedTuple):
    name: str
    start: int  # of its rows among all
    size: int
    weight: float


class MixSampler(Sampler):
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
        self._cfg, self._sources, start = cfg, list[Drawn](), 0
        by_size = not any(weights[name] for name in lengths)
        for name, own in lengths.items():
            given = weights[name]
            if weight := given if given is not None else len(own) if by_size else 1:
                self._sources.append(Drawn(name, start, len(own), weight))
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

    def _rows(self, source: Drawn, counts: Indices) -> Indices:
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
