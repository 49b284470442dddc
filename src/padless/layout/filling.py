"""Fills one rank's microbatches. A unit, which is a pair or a row, takes its loss in one of them."""

from collections.abc import Iterator
from itertools import chain, groupby, pairwise
from typing import NamedTuple

from padless.batch import Batch
from padless.layout.holding import Holding, split_at_weakest
from padless.layout.limits import Limits
from padless.layout.microbatch import DENSE_LAYOUTS, Microbatch, Numbers, own_tokens, whole_parts
from padless.layout.passes import Pass, scoring_passes
from padless.layout.prefixes import Prefixes


class _Load(NamedTuple):
    """Of a microbatch that is being filled."""

    sequences: int = 0
    width: int = 0  # of padded rows
    real: int = 0  # tokens, if none are shared
    distinct: int = 0  # and if all are that can be
    gain: int = 0  # of that sharing
    reads: bool = False  # anything held, and so pays for the copies of sharing anyway

    def joined(self, other: "_Load") -> "_Load":
        return _Load(
            self.sequences + other.sequences,
            max(self.width, other.width),
            self.real + other.real,
            self.distinct + other.distinct,
            self.gain + other.gain,
            self.reads or other.reads,
        )


class Filling:
    def __init__(self, limits: Limits, batch: Batch) -> None:
        assert limits.max_tokens or limits.size, "a plan needs a size or a token budget"
        self.limits, self.batch, self.holding = limits, batch, Holding(limits, batch)
        self._shares = limits.layout == "shared_prefix"

    def passes(self, units: list[Numbers]) -> list[Pass]:
        """Each microbatch once, forward only."""
        if self.limits.sort and self._shares:
            # Here neighbours should share a start; like lengths would save nothing.
            # An episode's last sequence has the history that its others start with.
            units = sorted(units, key=lambda unit: Prefixes.of(self.batch).place[unit[-1]])
            if self.limits.cuts_sequences:  # in any other order, all that is held might be kept at once
                self.holding.hold_common_starts(units)
        elif self.limits.sort:
            units = sorted(units, key=lambda unit: -max(len(self.batch.sequences[n].tokens) for n in unit))

        microbatches: list[Microbatch] = []
        for overflows, run in groupby(units, key=self._overflows):
            if overflows:
                microbatches += map(self._in_pieces, run)
            else:
                filled = self._fill(list(self._clusters(list(run))))
                microbatches += (self._ending(self._microbatch(numbers), numbers) for numbers in filled)
        return scoring_passes(microbatches, self.holding.microbatches)

    def _overflows(self, unit: Numbers) -> bool:
        if not self.limits.cuts_sequences and (self.batch.paired or len(unit) == 1):
            return False  # it runs alone
        return not self._fits(unit)

    def _fits(self, numbers: Numbers) -> bool:
        if self.limits.size:
            return len(numbers) <= self.limits.size
        row = Microbatch(self.batch, self.limits.layout, self.holding.rest(numbers))
        return row.positions <= (self.limits.max_tokens or 0)

    def _in_pieces(self, unit: Numbers) -> Microbatch:
        """A loss takes whole units, so all but the last piece is held."""
        if self.limits.cuts_sequences:
            last = self.holding.cut(self.holding.rest(unit), hold_last=False)
        else:
            *others, last = map(self._microbatch, self._fill([[number] for number in unit]))
            for microbatch in others:
                self.holding.hold_whole(microbatch)
        return self._ending(last, unit)

    def _ending(self, microbatch: Microbatch, numbers: Numbers) -> Microbatch:
        microbatch.ends = {number: self.holding.earlier(number) for number in sorted(numbers)}
        return microbatch

    def _microbatch(self, numbers: Numbers) -> Microbatch:
        parts, budget = self.holding.rest(numbers), self.limits.max_tokens
        if self._shares and self.limits.gain(parts) < 0 and not any(part.earlier for part in parts):
            apart = whole_parts(self.batch, numbers, "packed")
            if not budget or own_tokens(apart) <= budget:
                return Microbatch(self.batch, "packed", apart)
        return Microbatch(self.batch, self.limits.layout, parts)

    def _clusters(self, units: list[Numbers]) -> Iterator[Numbers]:
        """Units stay together if they fit, and share enough more than their neighbours do."""
        if not self._shares or self.limits.size:
            yield from units
            return
        prefixes, subtrees = Prefixes.of(self.batch), [(units, 0)]
        while subtrees:
            units, outside = subtrees.pop()
            overlaps = [prefixes.common(a[-1], b[-1]) for a, b in pairwise(units)]
            together = list(chain.from_iterable(units))
            if not overlaps or (
                max(overlaps) - outside > self.limits.cost_of_holding // 2 and self._fits(together)
            ):
                yield together
            else:
                subtrees += [(each, min(overlaps)) for each in reversed(split_at_weakest(units, overlaps))]

    def _fill(self, clusters: list[Numbers]) -> list[Numbers]:
        filled, last, load = list[Numbers](), Numbers(), _Load()
        for cluster in clusters:
            load = load.joined(self._load(cluster, after=last))
            if not last or not self._has_room(load):
                filled.append([])
                load = self._load(cluster, after=[])
            filled[-1] += cluster
            last = cluster
        return filled

    def _load(self, cluster: Numbers, after: Numbers) -> _Load:
        """What it adds. Exact in trie order; in any other it misses some sharing, so the budget holds."""
        joined, before = self.holding.rest(after + cluster), self.holding.rest(after)
        lengths = [len(self.batch.sequences[number].tokens) for number in cluster]
        return _Load(
            sequences=len(cluster),
            width=self.batch.longest if self.limits.layout == "global" else max(lengths),
            real=sum(lengths),
            distinct=own_tokens(joined) - own_tokens(before),
            gain=self.limits.gain(joined) - self.limits.gain(before),
            reads=any(map(self.holding.earlier, cluster)),
        )

    def _has_room(self, load: _Load) -> bool:
        if self.limits.size:
            return load.sequences <= self.limits.size * (1 + self.batch.paired)
        if self.limits.layout in DENSE_LAYOUTS:
            positions = load.sequences * load.width
        else:
            positions = load.distinct if load.reads or load.gain >= 0 else load.real
        return positions <= (self.limits.max_tokens or 0)
