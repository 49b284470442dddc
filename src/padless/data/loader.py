"""Load as much of a run's data as it needs, and more if it draws past that.

A run reads only the start of a dataset if the rest cannot change which examples its steps get. So a step gets
the same examples however much has been read.
"""

import json
from collections.abc import Callable
from math import ceil

import numpy as np

from padless.batch import Example
from padless.config import GenerateConfig, RunConfig, SamplerConfig
from padless.config.sources import DataSource
from padless.data.load import MIN_EXAMPLES, DataMix, LoadedData, load_mix
from padless.data.samplers import BatchSampler, MixSampler, make_sampler
from padless.errors import UserError


class DataLoader:
    """A run's tokenised data (`mix`) and its sampler. Both are replaced whenever more data is read."""

    def __init__(self, cfg: RunConfig, load: Callable[..., LoadedData]) -> None:
        self._cfg, self._sources, self._load = cfg, cfg.data_sources, load
        self._training = {name: item for name, item in self._sources.items() if not item.is_eval_set}
        self._samplers: dict[int, BatchSampler] = {}
        weights = {name: 1 if item.weight is None else item.weight for name, item in self._training.items()}
        self._shares = {name: weight / sum(weights.values()) for name, weight in weights.items()}

        if cfg.eval_only:
            self.mix = load_mix(self._sources, load, self._limits_without_training())
        elif cfg.train.max_steps is None:  # an epoch's length must be known
            self.mix = load_mix(self._sources, load)
        else:
            num_draws = cfg.train.max_steps * cfg.train.batch_size
            names = filter(self._can_read_in_part, self._training)
            limits = {name: self._limit_for(name, self._needed(name, num_draws)) for name in names}
            self.mix = load_mix(self._sources, load, limits)
            self.read_for(num_draws)

    def sampler(self, batch_size: int) -> BatchSampler:
        if batch_size not in self._samplers:
            self._samplers[batch_size] = build_sampler(self._cfg.sampler, self._sources, self.mix, batch_size)
        return self._samplers[batch_size]

    def batch(self, number: int, batch_size: int) -> list[Example]:
        """Return the examples of the sampler's batch `number`, which counts from 0 across epochs."""
        self.read_for((number + 1) * batch_size)
        return [self.mix.train[index] for index in self.sampler(batch_size).batch(number)]

    def read_for(self, num_draws: int) -> None:
        """Read on until the sampler's first `num_draws` examples are those that it would draw from all."""
        while limits := self.mix.limits:
            sizes = {name: len(examples) for name, examples in self.mix.sources.items() if self._shares[name]}
            short = [name for name in limits if len(self.mix.sources[name]) < self._needed(name, num_draws)]
            if not short and sum(sizes.values()) < num_draws:  # the first epoch might end before that
                short = [name for name in limits if name in sizes]
            if not short:
                return
            more = {
                name: max(2 * limits[name], self._limit_for(name, self._needed(name, num_draws)))
                for name in short
            }
            self._read_on(limits | more)

    def read_all(self) -> None:
        """Read the rest of every training dataset."""
        if self.mix.limits:
            self._read_on({})

    def has_fingerprint(self, fingerprint: str) -> bool:
        """Return whether a checkpoint's `DataMix.fingerprint` is of this data, however much its run read."""
        if fingerprint == self.mix.fingerprint:
            return True
        limits = json.loads(fingerprint.partition(" ")[2] or "{}")
        if limits == self.mix.limits or not limits.keys() <= self._training.keys():
            return False
        if any(item.data.streaming and name not in limits for name, item in self._training.items()):
            return False  # that run did not stream it, and a stream may be too long to read to its end
        return load_mix(self._sources, self._load, limits).fingerprint == fingerprint

    def _read_on(self, limits: dict[str, int]) -> None:
        mix = load_mix(self._sources, self._load, limits)
        for name, old in self.mix.sources.items():
            new_digests = mix.sources[name].compute_token_digests()[: len(old)]
            if not np.array_equal(new_digests, old.compute_token_digests()):
                raise UserError(
                    f"The training data{f' of {name}' if name else ''} has changed since the run began, so "
                    "the run cannot read on. Restore the data, and resume."
                )
        self.mix = mix
        self._samplers.clear()

    def _can_read_in_part(self, name: str) -> bool:
        """Return whether a dataset's first draws are independent of its later rows."""
        data = self._sources[name].data
        is_weighted_by_size = len(self._training) > 1 and not any(s.weight for s in self._training.values())
        if data.streaming and is_weighted_by_size:
            raise UserError(
                f"{data.key('streaming')} leaves the dataset's size unknown, so the mix cannot be weighted "
                "by size. Give each of data.sources a weight."
            )
        is_in_order = self._cfg.sampler.name == "sequential" and not data.eval_fraction
        return data.streaming or (is_in_order and not is_weighted_by_size)

    def _needed(self, name: str, num_draws: int) -> int:
        """Return the number of a dataset's training examples that decide the first `num_draws` draws."""
        count = ceil(num_draws * self._shares[name]) + len(self._training)
        window = self._sources[name].data.window if self._cfg.sampler.name == "shuffled" else None
        return ceil(count / window) * window if window else count

    def _limit_for(self, name: str, num_training: int) -> int:
        """Return how many examples to read so that, most likely, `num_training` are not held out."""
        data = self._sources[name].data
        if data.window and data.eval_fraction:
            num_training = max(num_training + 2 * ceil(data.eval_fraction * data.window), data.window)
        # Round up to three significant bits, so that runs of about the same length share a cached result.
        unit = 1 << max(num_training, MIN_EXAMPLES).bit_length() - 3
        return ceil(max(num_training, MIN_EXAMPLES) / unit) * unit

    def _limits_without_training(self) -> dict[str, int]:
        """Return the limits for `eval_only` and `padless generate`, which take a dataset's first examples."""
        cfg, limits = self._cfg, {}
        has_held_out = any(
            item.data.eval_path or item.data.eval_split or item.data.eval_fraction
            for item in self._sources.values()
        )
        for name, source in self._training.items():
            if isinstance(cfg, GenerateConfig):
                count = cfg.max_rows
            else:
                count = 0 if has_held_out else source.max_examples
            if source.data.streaming and count is not None:
                limits[name] = self._limit_for(name, count)
        return limits


def build_sampler(
    cfg: SamplerConfig, sources: dict[str, DataSource], data: DataMix, batch_size: int
) -> BatchSampler:
    """Return the batch sampler that `cfg` names. With several datasets, it mixes them by their weights."""
    windows = {name: sources[name].data.window for name in data.sources}
    if "" in sources or not data.sources:
        return make_sampler(cfg, data.train.lengths, batch_size, windows.get(""))
    lengths = {name: examples.lengths for name, examples in data.sources.items()}
    return MixSampler(cfg, lengths, {name: sources[name].weight for name in lengths}, batch_size, windows)
