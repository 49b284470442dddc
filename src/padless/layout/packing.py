"""Packs one rank's sequences into microbatches, greedily.

A microbatch holds up to `microbatch.max_tokens` tokens, or else a fixed number of sequences or preference
pairs (`microbatch.size`).
"""

import math
from collections.abc import Iterator
from itertools import accumulate, chain, groupby, pairwise
from typing import NamedTuple

from padless.batch import Batch
from padless.layout.microbatch import (
    DENSE_LAYOUTS,
    Microbatch,
    PlanLimits,
    SeqIds,
    SequenceSlice,
    count_new_tokens,
    full_slices,
)
from padless.layout.prefix_passes import PrefixPlanner
from padless.layout.schedule import Pass, schedule_scoring
from padless.layout.split_by_cost import Size, SizedUnit
from padless.layout.trie import PrefixTrie, split_into_subtrees

MAX_REGROUPINGS = 2  # how often to cache what microbatches repeat, and refill them. A third time gains little


class _Load(NamedTuple):
    """Running counts of the sequences and tokens in a microbatch that is being filled."""

    num_sequences: int = 0
    width: int = 0  # of a padded row
    unshared_tokens: int = 0  # the length of the packed row if no prefix is shared
    distinct_tokens: int = 0  # its length if all prefixes are shared
    sharing_gain: int = 0
    reads_cache: bool = False  # if so, attention copies keys anyway, so sharing prefixes is free

    def plus(self, other: "_Load") -> "_Load":
        return _Load(
            self.num_sequences + other.num_sequences,
            max(self.width, other.width),
            self.unshared_tokens + other.unshared_tokens,
            self.distinct_tokens + other.distinct_tokens,
            self.sharing_gain + other.sharing_gain,
            self.reads_cache or other.reads_cache,
        )


class Packer:
    """Packs one rank's sequences into microbatches, filling each until the next sequence does not fit.

    Each of `units` is the sequence ids of one sample or preference pair, which the loss must receive
    together. A multi-turn sample may have several sequences. A sample or pair with too many tokens for one
    microbatch is split over several. Those microbatches then keep their per-token outputs, such as log-probs,
    so that the loss can be computed after the last of them.

    With `cache_repeats`, tokens that episodes in different microbatches share are cached where that pays.
    """

    def __init__(
        self, limits: PlanLimits, batch: Batch, units: list[SeqIds], cache_repeats: bool = True
    ) -> None:
        assert limits.max_tokens or limits.size, "a plan needs a size or a token budget"
        self.limits, self.batch = limits, batch
        self.prefix_planner = PrefixPlanner(limits, batch)
        self._shares_prefixes = limits.layout == "shared_prefix"
        self._has_branching_units = not batch.paired and any(len(unit) > 1 for unit in units)
        if limits.sort and self._shares_prefixes:
            # Put sequences with a common prefix side by side. Sorting by length would save no padding here.
            units = self._sort_in_trie_order(units)
            if limits.splits_sequences:  # in any other order, all prefixes might be in the cache at once
                self.prefix_planner.cache_shared_prefixes(units)
        elif limits.sort:
            units = sorted(units, key=lambda unit: -max(len(batch.sequences[n].tokens) for n in unit))

        groups = self._group(units)
        self.has_cached_repeats = False
        can_cache = limits.sort and self._shares_prefixes and limits.splits_sequences
        for _ in range(MAX_REGROUPINGS if cache_repeats and can_cache and self._has_branching_units else 0):
            if not self.prefix_planner.cache_repeated_tokens(units, groups):
                break
            self.has_cached_repeats = True
            # Refilling needs fewer microbatches, but may part other episodes that share tokens.
            groups = min(self._group(units), groups, key=self._estimate_cost)

        self._unsplit_units = [unit for unit in units if not self._needs_splitting(unit)]
        unsplit = set(chain.from_iterable(self._unsplit_units))
        # The microbatches with a loss. `prefix_planner` has the others.
        self.microbatches = [
            self.build_microbatch(seq_ids) if seq_ids[0] in unsplit else self._split_unit(seq_ids)
            for seq_ids in groups
        ]

    def schedule(self, microbatches: list[Microbatch]) -> list[Pass]:
        """Return the forward passes that run these microbatches, in order.

        The list includes the extra microbatches that first compute the keys and values of their prefixes.
        """
        return schedule_scoring(microbatches, self.prefix_planner.microbatches)

    def build_microbatch(self, seq_ids: SeqIds) -> Microbatch:
        """Return one microbatch that holds these sequences, after which their loss can be computed.

        It omits any leading tokens that an earlier microbatch computes, since their keys and values are
        cached.
        """
        return self._assign_losses(self._lay_out(seq_ids), seq_ids)

    def partition_movable(self) -> tuple[list[Microbatch], list[SizedUnit]]:
        """Return the microbatches that must stay as they are, and the samples or pairs free to be regrouped.

        A microbatch must stay if it finishes a sample or preference pair that exceeds the token budget. It
        must also stay if it attends to a prefix from an earlier microbatch, unless all of this rank's
        microbatches do. Regrouping such microbatches would keep several prefixes' keys and values in memory
        at once.
        """
        budget, unsplit = self.limits.max_tokens or 0, set(chain.from_iterable(self._unsplit_units))
        reads = {prefixes for microbatch in self.microbatches for prefixes in microbatch.loss_seqs.values()}
        common = min(reads, key=len, default=())
        if any(prefixes[: len(common)] != common for prefixes in reads):
            common = ()
        pinned, movable = [], set[int]()
        for microbatch in self.microbatches:
            if microbatch.num_tokens <= budget and all(
                seq_id in unsplit and prefixes == common for seq_id, prefixes in microbatch.loss_seqs.items()
            ):
                movable.update(microbatch.loss_seqs)
            else:
                pinned.append(microbatch)
        units = self._sort_in_trie_order([unit for unit in self._unsplit_units if unit[0] in movable])
        return pinned, self._measure_units(units)

    def _sort_in_trie_order(self, units: list[SeqIds]) -> list[SeqIds]:
        order, sequences = PrefixTrie.for_batch(self.batch).order, self.batch.sequences
        if not self._has_branching_units:
            return sorted(units, key=lambda unit: order[unit[-1]])

        # An episode's last sequence may be a sub-agent's or follow a summary, and so lack the task. Sort by
        # the first prompt, and then by the sequence that has most of the history.
        def key(unit: SeqIds) -> tuple[bytes, int]:
            first, longest = sequences[unit[0]], max(unit, key=lambda seq_id: len(sequences[seq_id].tokens))
            return first.tokens[: first.prompt_length].tobytes(), order[longest]

        return sorted(units, key=key)

    def _group(self, units: list[SeqIds]) -> list[SeqIds]:
        """Return the sequence ids of each microbatch. A sample or pair that must be split is on its own."""
        groups: list[SeqIds] = []
        for needs_splitting, run in groupby(units, key=self._needs_splitting):
            members = list(run)
            groups += members if needs_splitting else self._fill(list(self._cluster(members)))
        return groups

    def _estimate_cost(self, groups: list[SeqIds]) -> float:
        """Estimate the cost, in tokens, of these microbatches. It is infinite if one is over the budget."""
        rows = self.batch.seq_rows
        if not all(rows[seq_ids[0]] == rows[seq_ids[-1]] or self._fits(seq_ids) for seq_ids in groups):
            return math.inf
        overhead = self.limits.prefix_overhead // 2  # that of one call of the model
        return sum(self.prefix_planner.count_remaining(seq_ids) + overhead for seq_ids in groups)

    def _measure_units(self, units: list[SeqIds]) -> list[SizedUnit]:
        """Return each sample or preference pair with its token count and estimated compute cost.

        `units` has the sequence ids of each sample or pair. The units must be in lexicographic order of their
        tokens, and must all continue from the same cached prefixes (leading tokens that earlier microbatches
        computed).
        """

        def size(spans: list[tuple[int, int]]) -> Size:
            return Size(sum(stop - start for start, stop in spans), round(self.limits.cost(spans)))

        trie, seq_ids = PrefixTrie.for_batch(self.batch), list(chain.from_iterable(units))
        remaining_slices = self.prefix_planner.remaining_slices
        shares = self._shares_prefixes and not self._is_cheaper_unshared(seq_ids, remaining_slices(seq_ids))
        sized: list[SizedUnit] = []
        for unit in units:
            start = self.prefix_planner.cached_length(unit[-1])
            slices = remaining_slices(unit) if shares else full_slices(self.batch, unit, "packed")
            shared = trie.shared_length(sized[-1].seq_ids[-1], unit[-1]) if sized and shares else 0
            spans = [(part.new_start, part.stop) for part in slices]
            sized.append(SizedUnit(unit, size(spans), size([(start, max(start, shared))])))
        return sized

    def _is_cheaper_unshared(self, seq_ids: SeqIds, slices: list[SequenceSlice]) -> bool:
        return self.limits.sharing_gain(slices) < 0 and not self._reads_cache(seq_ids)

    def _reads_cache(self, seq_ids: SeqIds) -> bool:
        return any(map(self.prefix_planner.prefixes, seq_ids))

    def _needs_splitting(self, unit: SeqIds) -> bool:
        if not self.limits.splits_sequences and (self.batch.paired or len(unit) == 1):
            return False  # it cannot be split, so if it is too large it runs alone
        return not self._fits(unit)

    def _fits(self, seq_ids: SeqIds) -> bool:
        if self.limits.size:
            return len(seq_ids) <= self.limits.size
        row = Microbatch(self.batch, self.limits.layout, self.prefix_planner.remaining_slices(seq_ids))
        return not row.slices or row.num_tokens <= (self.limits.max_tokens or 0)

    def _split_unit(self, unit: SeqIds) -> Microbatch:
        """Split a sample or preference pair that does not fit in one microbatch. Return its last microbatch.

        The earlier microbatches keep their per-token outputs, such as log-probs, so that the loss can be
        computed after the last.
        """
        if self.limits.splits_sequences:
            last = self.prefix_planner.split_row(self.prefix_planner.remaining_slices(unit), cache_last=False)
        else:
            *others, last = map(self._lay_out, self._fill([[seq_id] for seq_id in unit]))
            for microbatch in others:
                self.prefix_planner.cache_outputs(microbatch)
        return self._assign_losses(last, unit)

    def _assign_losses(self, microbatch: Microbatch, seq_ids: SeqIds) -> Microbatch:
        microbatch.loss_seqs = {seq_id: self.prefix_planner.prefixes(seq_id) for seq_id in sorted(seq_ids)}
        return microbatch

    def _lay_out(self, seq_ids: SeqIds) -> Microbatch:
        """Return a microbatch of these sequences, minus leading tokens that earlier microbatches compute.

        A prefix that several of the sequences have in common is computed only once, if that is cheaper.
        """
        slices, budget = self.prefix_planner.remaining_slices(seq_ids), self.limits.max_tokens
        if self._shares_prefixes and self._is_cheaper_unshared(seq_ids, slices):
            unshared = full_slices(self.batch, seq_ids, "packed")
            if not budget or count_new_tokens(unshared) <= budget:
                return Microbatch(self.batch, "packed", unshared)
        return Microbatch(self.batch, self.limits.layout, slices)

    def _cluster(self, units: list[SeqIds]) -> Iterator[SeqIds]:
        """Yield lists of sequence ids that should go into the same microbatch.

        Samples or preference pairs (`units`) with a common prefix form one list if they fit into a
        microbatch, and if they share clearly more tokens with each other than with the others.
        """
        if not self._shares_prefixes or self.limits.size:
            yield from units
            return
        trie, cached_length = PrefixTrie.for_batch(self.batch), self.prefix_planner.cached_length
        if self._has_branching_units:
            overlaps = self.prefix_planner.count_overlaps(units)
        else:
            overlaps = [trie.shared_length(a[-1], b[-1]) for a, b in pairwise(units)]
        # The fewest tokens that each sample or pair adds after the one before it. Sums of these show cheaply
        # that most subtrees of the prefix tree cannot fit into one microbatch.
        added = (
            len(self.batch.sequences[unit[-1]].tokens) - max(overlap, cached_length(unit[-1]))
            for unit, overlap in zip(units[1:], overlaps)
        )
        cu_added = list(accumulate(added, initial=0)) if self.limits.sort else [0] * len(units)
        subtrees = [(range(len(units)), 0)]
        while subtrees:
            subtree, parent_depth = subtrees.pop()
            first, last = subtree[0], subtree[-1]
            within = overlaps[first:last]
            if cu_added[last] - cu_added[first] <= (self.limits.max_tokens or 0):
                seq_ids = list(chain.from_iterable(units[first : last + 1]))
                if first == last or (
                    max(within) - parent_depth > self.limits.prefix_overhead // 2 and self._fits(seq_ids)
                ):
                    yield seq_ids
                    continue
            depth = min(within)
            subtrees += [(child, depth) for child in reversed(split_into_subtrees(subtree, within))]

    def _fill(self, clusters: list[SeqIds]) -> list[SeqIds]:
        """Fill microbatches one after another, and return the sequence ids in each.

        Each of `clusters` is a list of sequence ids that must go into the same microbatch.
        """
        microbatches: list[SeqIds] = []
        previous: SeqIds = []
        load = _Load()
        for cluster in clusters:
            load = load.plus(self._added_load(cluster, after=previous))
            if not previous or not self._is_within_limits(load):
                microbatches.append([])
                load = self._added_load(cluster, after=[])
            microbatches[-1] += cluster
            previous = cluster
        return microbatches

    def _added_load(self, cluster: SeqIds, after: SeqIds) -> _Load:
        """Return the sequence and token counts that the sequences `cluster` would add to a microbatch.

        `after` are the sequences that were last added to that microbatch. Only prefixes shared with `after`
        are discounted. So the token count is exact if sequences are sorted by their tokens, and otherwise an
        overestimate, which keeps the microbatch within the token budget.
        """
        together = self.prefix_planner.remaining_slices(after + cluster)
        before = self.prefix_planner.remaining_slices(after)
        lengths = [len(self.batch.sequences[seq_id].tokens) for seq_id in cluster]
        return _Load(
            num_sequences=len(cluster),
            width=self.batch.longest if self.limits.layout == "global" else max(lengths),
            unshared_tokens=sum(lengths),
            distinct_tokens=count_new_tokens(together) - count_new_tokens(before),
            sharing_gain=self.limits.sharing_gain(together) - self.limits.sharing_gain(before),
            reads_cache=self._reads_cache(cluster),
        )

    def _is_within_limits(self, load: _Load) -> bool:
        if self.limits.size:
            return load.num_sequences <= (2 * self.limits.size if self.batch.paired else self.limits.size)
        if self.limits.layout in DENSE_LAYOUTS:
            num_tokens = load.num_sequences * load.width
        elif load.reads_cache or load.sharing_gain >= 0:
            num_tokens = load.distinct_tokens
        else:
            num_tokens = load.unshared_tokens
        return num_tokens <= (self.limits.max_tokens or 0)
