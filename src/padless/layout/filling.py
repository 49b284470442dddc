"""Fills one rank's microbatches. A unit, which is a pair or a row, takes its loss in one of them."""

from collections.abc import Iterator
from itertools import chain, groupby, pairwise

from padless.batch import Batch
from padless.layout.holding import Holding, split_at_weakest
from padless.layout.limits import Limits
from padless.layout.microbatch import DENSE_LAYOUTS, Microbatch, Numbers, Part, own_tokens, whole_parts
from padless.layout.passes import Pass, scoring_passes
from padless.layout.prefixes import Prefixes


class Filling:
    def __init__(self, limits: Limits, batch: Batch) -> None:
        assert limits.max_tokens or limits.size, "a plan needs a size or a token budget"
        self.limits, self.batch, self.holding = limits, batch, Holding(limits, batch)
        self._shares = limits.layout == "shared_prefix"

    def passes(self, units: list[Numbers]) -> list[Pass]:
        """Each microbatch once, forward only."""
        if self.limits.sort and self._shares:
            # Here neighbours should share a start; like lengths would save nothing.
            units = sorted(units, key=lambda unit: Prefixes.of(self.batch).place[unit[0]])
        elif self.limits.sort:
            units = sorted(units, key=lambda unit: -max(len(self.batch.sequences[n].tokens) for n in unit))
        if self._shares and self.limits.cuts_sequences:
            self.holding.hold_common_starts(units)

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
        if self._shares and self.limits.gain(parts) < 0 and not _reads(parts):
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
            overlaps = [prefixes.common(a[0], b[0]) for a, b in pairwise(units)]
            together = list(chain.from_iterable(units))
            if not overlaps or (
                min(overlaps) - outside > self.limits.cost_of_holding // 2 and self._fits(together)
            ):
                yield together
            else:
                subtrees += [(each, min(overlaps)) for each in reversed(split_at_weakest(units, overlaps))]

    def _fill(self, clusters: list[Numbers]) -> list[Numbers]:
        limits, filled = self.limits, list[Numbers]()
        if limits.size:
            for cluster in clusters:
                if not filled or len(filled[-1]) + len(cluster) > limits.size * (1 + self.batch.paired):
                    filled.append([])
                filled[-1] += cluster
            return filled

        last: Numbers = []
        distinct = gain = width = real = reads = 0
        for cluster in clusters:
            alone = self.holding.rest(cluster)
            lengths = [self.batch.longest if limits.layout == "global" else part.stop for part in alone]
            width, real, reads = max(width, *lengths), real + sum(lengths), reads or _reads(alone)
            if limits.layout in DENSE_LAYOUTS:
                used = width * (len(cluster) + (len(filled[-1]) if last else 0))
            else:
                # Exact in trie order; in any other it misses some sharing, so the budget still holds.
                joined, before = self.holding.rest(last + cluster), self.holding.rest(last)
                distinct += own_tokens(joined) - own_tokens(before)
                gain += limits.gain(joined) - limits.gain(before)
                used = distinct if reads or gain >= 0 else real
            if not last or used > (limits.max_tokens or 0):
                filled.append([])
                width, real, reads = max(lengths), sum(lengths), _reads(alone)
                distinct, gain = own_tokens(alone), limits.gain(alone)
            filled[-1] += cluster
            last = cluster
        return filled


def _reads(parts: list[Part]) -> bool:
    """Such a microbatch pays for the copies of sharing anyway."""
    return any(part.earlier for part in parts)
