"""Fills one rank's microbatches. A unit, which is a pair or a row, takes its loss in one of them."""

from collections.abc import Iterator
from itertools import accumulate, chain, groupby, pairwise, repeat
from typing import NamedTuple

from padless.batch import Batch
from padless.layout.limits import PlanLimits
from padless.layout.microbatch import (
    DENSE_LAYOUTS,
    Microbatch,
    SeqIds,
    SequenceSlice,
    count_new_tokens,
    full_slices,
)
from padless.layout.passes import Pass, scoring_passes
from padless.layout.prefix_passes import PrefixPlanner
from padless.layout.splitting import Size, SizedUnit
from padless.layout.trie import PrefixTrie, split_into_subtrees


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


class Packer:
    def __init__(self, limits: PlanLimits, batch: Batch, units: list[SeqIds]) -> None:
        """Fills greedily: each microbatch takes units until the next does not fit."""
        assert limits.max_tokens or limits.size, "a plan needs a size or a token budget"
        self.limits, self.batch, self.holding = limits, batch, PrefixPlanner(limits, batch)
        self._shares = limits.layout == "shared_prefix"
        if self.limits.sort and self._shares:
            # Here neighbours should share a start; like lengths would save nothing.
            units = self._in_trie_order(units)
            if self.limits.splits_sequences:  # in any other order, all that is held might be kept at once
                self.holding.hold_common_starts(units)
        elif self.limits.sort:
            units = sorted(units, key=lambda unit: -max(len(self.batch.sequences[n].tokens) for n in unit))

        self.microbatches: list[Microbatch] = []  # that take a loss; `holding` has the others
        self._whole: list[SeqIds] = []  # the units that are not cut into pieces
        for overflows, run in groupby(units, key=self._overflows):
            if overflows:
                self.microbatches += map(self._in_pieces, run)
            else:
                whole = list(run)
                self._whole += whole
                self.microbatches += map(self.finished, self._fill(list(self._clusters(whole))))

    def passes(self, microbatches: list[Microbatch]) -> list[Pass]:
        """These microbatches and the held ones that they read: each once, forward only."""
        return scoring_passes(microbatches, self.holding.microbatches)

    def finished(self, numbers: SeqIds) -> Microbatch:
        """A microbatch that computes what is not held of these sequences, and takes their loss."""
        return self._ending(self._microbatch(numbers), numbers)

    def pinned_and_loose(self) -> tuple[list[Microbatch], list[SizedUnit]]:
        """The microbatches that must stay as they are, and the units of the others, which may be regrouped.

        One is pinned if it ends a unit that is over the budget, or reads a held prefix that not all on the
        rank read: regrouping those would keep several such prefixes in memory at once.
        """
        budget, whole = self.limits.max_tokens or 0, set(chain.from_iterable(self._whole))
        reads = {held for each in self.microbatches for held in each.loss_seqs.values()}
        common = min(reads, key=len, default=())
        if any(held[: len(common)] != common for held in reads):
            common = ()
        pinned, loose = [], set[int]()
        for each in self.microbatches:
            if each.num_tokens <= budget and all(
                n in whole and held == common for n, held in each.loss_seqs.items()
            ):
                loose.update(each.loss_seqs)
            else:
                pinned.append(each)
        return pinned, self._sized(self._in_trie_order([unit for unit in self._whole if unit[0] in loose]))

    def _in_trie_order(self, units: list[SeqIds]) -> list[SeqIds]:
        # An episode's last sequence has the history that its others start with.
        place = PrefixTrie.for_batch(self.batch).place
        return sorted(units, key=lambda unit: place[unit[-1]])

    def _sized(self, units: list[SeqIds]) -> list[SizedUnit]:
        """They are in trie order, and all read the same held microbatches, if any."""

        def size(spans: list[tuple[int, int]]) -> Size:
            return Size(sum(stop - start for start, stop in spans), round(self.limits.cost(spans)))

        prefixes, numbers = PrefixTrie.for_batch(self.batch), list(chain.from_iterable(units))
        shares = self._shares and not self._is_better_apart(numbers, self.holding.rest(numbers))
        sized: list[SizedUnit] = []
        for unit in units:
            start = self.holding.held_tokens(unit[-1])
            own = self.holding.rest(unit) if shares else full_slices(self.batch, unit, "packed")
            common = prefixes.common(sized[-1].numbers[-1], unit[-1]) if sized and shares else 0
            spans = [(part.new_start, part.stop) for part in own]
            sized.append(SizedUnit(unit, size(spans), size([(start, max(start, common))])))
        return sized

    def _is_better_apart(self, numbers: SeqIds, parts: list[SequenceSlice]) -> bool:
        return self.limits.gain(parts) < 0 and not any(map(self.holding.earlier, numbers))

    def _overflows(self, unit: SeqIds) -> bool:
        if not self.limits.splits_sequences and (self.batch.paired or len(unit) == 1):
            return False  # it runs alone
        return not self._fits(unit)

    def _fits(self, numbers: SeqIds) -> bool:
        if self.limits.size:
            return len(numbers) <= self.limits.size
        row = Microbatch(self.batch, self.limits.layout, self.holding.rest(numbers))
        return not row.slices or row.num_tokens <= (self.limits.max_tokens or 0)

    def _in_pieces(self, unit: SeqIds) -> Microbatch:
        """A loss takes whole units, so all but the last piece is held."""
        if self.limits.splits_sequences:
            last = self.holding.cut(self.holding.rest(unit), hold_last=False)
        else:
            *others, last = map(self._microbatch, self._fill([[number] for number in unit]))
            for microbatch in others:
                self.holding.hold_whole(microbatch)
        return self._ending(last, unit)

    def _ending(self, microbatch: Microbatch, numbers: SeqIds) -> Microbatch:
        microbatch.loss_seqs = {number: self.holding.earlier(number) for number in sorted(numbers)}
        return microbatch

    def _microbatch(self, numbers: SeqIds) -> Microbatch:
        parts, budget = self.holding.rest(numbers), self.limits.max_tokens
        if self._shares and self._is_better_apart(numbers, parts):
            apart = full_slices(self.batch, numbers, "packed")
            if not budget or count_new_tokens(apart) <= budget:
                return Microbatch(self.batch, "packed", apart)
        return Microbatch(self.batch, self.limits.layout, parts)

    def _clusters(self, units: list[SeqIds]) -> Iterator[SeqIds]:
        """Units stay together if they fit, and share enough more than their neighbours do."""
        if not self._shares or self.limits.size:
            yield from units
            return
        prefixes = PrefixTrie.for_batch(self.batch)
        overlaps = [prefixes.common(a[-1], b[-1]) for a, b in pairwise(units)]
        # In the trie's order each unit adds at least so many tokens, which rules most subtrees out at once.
        added = (
            len(self.batch.sequences[unit[-1]].tokens) - max(overlap, self.holding.held_tokens(unit[-1]))
            for unit, overlap in zip(units[1:], overlaps)
        )
        least = list(accumulate(added, initial=0)) if self.limits.sort else [0] * len(units)
        subtrees = [(range(len(units)), 0)]
        while subtrees:
            subtree, outside = subtrees.pop()
            first, last = subtree[0], subtree[-1]
            if least[last] - least[first] <= (self.limits.max_tokens or 0):
                together = list(chain.from_iterable(units[first : last + 1]))
                if first == last or (
                    max(overlaps[first:last]) - outside > self.limits.cost_of_holding // 2
                    and self._fits(together)
                ):
                    yield together
                    continue
            within = overlaps[first:last]
            subtrees += zip(reversed(split_into_subtrees(subtree, within)), repeat(min(within)))

    def _fill(self, clusters: list[SeqIds]) -> list[SeqIds]:
        filled, last, load = list[SeqIds](), SeqIds(), _Load()
        for cluster in clusters:
            load = load.joined(self._load(cluster, after=last))
            if not last or not self._has_room(load):
                filled.append([])
                load = self._load(cluster, after=[])
            filled[-1] += cluster
            last = cluster
        return filled

    def _load(self, cluster: SeqIds, after: SeqIds) -> _Load:
        """What it adds. Exact in trie order; in any other it misses some sharing, so the budget holds."""
        joined, before = self.holding.rest(after + cluster), self.holding.rest(after)
        lengths = [len(self.batch.sequences[number].tokens) for number in cluster]
        return _Load(
            sequences=len(cluster),
            width=self.batch.longest if self.limits.layout == "global" else max(lengths),
            real=sum(lengths),
            distinct=count_new_tokens(joined) - count_new_tokens(before),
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
