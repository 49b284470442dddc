"""Decides which prefixes are computed ahead of the rest of their sequences, in separate microbatches.

Such a prefix is *cached*: its keys and values are kept, and the microbatches that hold the rest of the
sequences attend to them.

A prefix is cached when the sequences that start with it are too many for one microbatch, or when a single
sequence is over the token budget.

The sequences form a prefix tree, with a *fork* wherever they diverge. The tree's *main path* follows, at each
fork, the branch with most of the tokens, and is cached or not as a whole. That matters for sequences that
each extend the previous sequence, such as the turns of a dialogue: the few tokens between two forks are not
worth a microbatch, but the entire path is.

An episode of several sequences lies on many branches at once, so the tree alone does not tell which of its
tokens several microbatches need. Those are found after the episodes have been assigned to microbatches.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np

from padless.batch import Batch
from padless.images.identity import image_runs, is_inside_image
from padless.layout.microbatch import (
    FORWARD_COST,
    Microbatch,
    PlanLimits,
    SeqIds,
    SequenceSlice,
    count_new_tokens,
    full_slices,
)
from padless.layout.trie import PrefixTrie

# The prefix to cache extends past a branching point of the prefix tree if one branch has this fraction of the
# tokens. The other branches then shrink geometrically, so planning visits each sequence only a logarithmic
# number of times.
MAIN_BRANCH_FRACTION = 0.75
# Episodes that have a quarter of their repeated tokens in common are cached together, however many those are.
MAX_CACHED_PER_OVERLAP = 4


class _Fork(NamedTuple):
    """A node of the prefix tree at which sequences with a common prefix diverge."""

    depth: int  # the number of tokens that the sequences passing through it have in common
    num_tokens: int  # still to be computed for those sequences, with each shared token counted once
    num_units: int  # the number of samples or pairs that those sequences belong to
    branches: list[range]  # the sequences that leave the main path here, as indices in sorted order


class PrefixPlanner:
    """Builds the microbatches in which one rank computes prefixes ahead of the rest of their sequences.

    The prefixes' keys and values are cached, for the microbatches that hold the rest of the sequences. This
    class also tracks how many leading tokens of each sequence are cached.
    """

    def __init__(self, limits: PlanLimits, batch: Batch) -> None:
        self.limits, self.batch = limits, batch
        self.microbatches: list[Microbatch] = []  # each comes after those that it reads
        # By sequence id: how many of its tokens are cached, and the microbatches that compute them.
        self._cached: dict[int, tuple[int, tuple[Microbatch, ...]]] = {}

    def prefixes(self, seq_id: int) -> tuple[Microbatch, ...]:
        """Return, in order, the microbatches that compute a sequence's leading tokens ahead of the rest."""
        return self._cached.get(seq_id, (0, ()))[1]

    def cached_length(self, seq_id: int) -> int:
        """Return how many of a sequence's leading tokens are computed by earlier microbatches."""
        return self._cached.get(seq_id, (0, ()))[0]

    def remaining_slices(self, seq_ids: SeqIds) -> list[SequenceSlice]:
        """Return the part of each sequence that no earlier microbatch computes.

        The parts are ordered so that common prefixes are adjacent. A sequence with no tokens left is omitted.
        """
        if not self._cached:
            return full_slices(self.batch, seq_ids, self.limits.layout)
        by_prefix: dict[tuple[int, tuple[Microbatch, ...]], SeqIds] = {}
        for seq_id in seq_ids:
            start, prefixes = self._cached.get(seq_id, (0, ()))
            if start < len(self.batch.sequences[seq_id].tokens):
                by_prefix.setdefault((start, prefixes[-1:]), []).append(seq_id)
        return [
            SequenceSlice(
                part.seq_id, start, max(start, part.new_start), part.stop, self.prefixes(part.seq_id)
            )
            for (start, _), consumers in by_prefix.items()
            for part in full_slices(self.batch, consumers, self.limits.layout)
        ]

    def cache_shared_prefixes(self, units: list[SeqIds]) -> None:
        """Plan separate microbatches for the prefixes shared by more sequences than fit into one microbatch.

        The keys and values of such a prefix are cached, so that later microbatches need not recompute it.
        `units` are the sequence ids of each sample or preference pair. In each subtree of their prefix tree
        that exceeds the token budget, the path that most tokens lie under is cached, if that saves compute.
        Each sequence reads the cached path up to the token at which the two diverge.
        """
        trie, budget = PrefixTrie.for_batch(self.batch), self.limits.max_tokens
        assert budget
        unit_index = {seq_id: index for index, unit in enumerate(units) for seq_id in unit}
        # Each subtree of the prefix tree: its sequence ids, and how many tokens they share with others.
        subtrees = [(sorted(unit_index, key=trie.order.__getitem__), 0)]
        while subtrees:
            seq_ids, parent_depth = subtrees.pop()
            unit_indices = [unit_index[seq_id] for seq_id in seq_ids]
            consumers = [units[index] for index in dict.fromkeys(unit_indices)]
            if len(consumers) < 2:  # one sample or pair shares prefixes within its own microbatches
                continue
            remaining = self.remaining_slices([seq_id for unit in consumers for seq_id in unit])
            num_tokens = count_new_tokens(remaining)
            if num_tokens <= budget:
                continue
            start, prefixes = self._cached.get(seq_ids[0], (0, ()))
            slices = full_slices(self.batch, seq_ids, self.limits.layout)
            # Ranks run in lockstep, and only a prefix common to all sequences is cached by every rank at the
            # same time. So that prefix is cached by itself, if it is long enough to be worth a microbatch.
            in_lockstep = self.limits.ranks == 1 or len(seq_ids) == len(unit_index)
            max_first_prefix = (
                self.limits.prefix_overhead if in_lockstep and self.limits.ranks > 1 else math.inf
            )
            forks = _find_main_path(slices, unit_indices, start, num_tokens, budget, max_first_prefix)
            # Cache only as much of the prefix as needed: its tail fits into one microbatch with the sequences
            # that follow it.
            stop = max(min(fork.depth, start + fork.num_tokens - budget) for fork in forks)
            stop = self._uncut_span(seq_ids[forks[-1].branches[0].start], stop).stop
            # The first `parent_depth` tokens save nothing, as other sequences need them computed anyway.
            depths_above = [max(start, parent_depth), *(fork.depth for fork in forks)]
            saved = sum(
                (self._count_passes(fork, start) - 1) * (fork.depth - depth_above)
                for fork, depth_above in zip(forks, depths_above)
            )
            cost = FORWARD_COST * (stop - start) + self._overhead(in_lockstep)
            branches = [(branch, fork.depth) for fork in forks for branch in fork.branches]
            branches.sort(key=lambda pair: pair[0].start)
            if forks[-1].depth - start >= budget or (saved > cost and self._is_worth_sharing(remaining)):
                stops = [max(start, min(depth, stop)) for branch, depth in branches for _ in branch]
                prefix_slices = [
                    SequenceSlice(part.seq_id, start, min(max(start, part.new_start), end), end, prefixes)
                    for part, end in zip(slices, stops, strict=True)
                ]
                self.split_row(prefix_slices)
            subtrees += [(seq_ids[branch.start : branch.stop], depth) for branch, depth in branches]

    def count_remaining(self, seq_ids: SeqIds) -> int:
        """Return how many distinct tokens of these sequences are not cached."""
        return count_new_tokens(self.remaining_slices(seq_ids))

    def count_overlaps(self, units: list[SeqIds]) -> list[int]:
        """Return how many uncached tokens each episode has in common with the next, on all its branches."""
        sizes = map(self.count_remaining, units)
        return [
            sum(both) - self.count_remaining(a + b) for (a, b), both in zip(pairwise(units), pairwise(sizes))
        ]

    def cache_repeated_tokens(self, units: list[SeqIds], microbatches: list[SeqIds]) -> bool:
        """Cache tokens that more than one of `microbatches` would compute, and return whether any were.

        `units` are the sequence ids of each episode, in the microbatches' order. What neighbouring episodes
        repeat is cached together, so that short branches share the overhead of one microbatch.
        """
        owners = {seq_id: index for index, seq_ids in enumerate(microbatches) for seq_id in seq_ids}
        overhead = self._overhead(in_lockstep=self.limits.ranks == 1)
        overlaps, max_size = list[int](), 0
        num_cached, windows = len(self.microbatches), [range(len(units))]
        while windows:
            window = windows.pop()
            by_owner: dict[int, SeqIds] = {}
            for index in window:
                by_owner.setdefault(owners[units[index][0]], []).extend(units[index])
            remaining = self.remaining_slices(list(chain.from_iterable(by_owner.values())))
            saved = sum(map(self.count_remaining, by_owner.values())) - count_new_tokens(remaining)
            if saved <= overhead:
                continue
            repeated = _find_repeated(remaining, owners)
            size = count_new_tokens(repeated)
            if not overlaps:  # most batches repeat too little to get this far
                overlaps = self.count_overlaps(units)
                max_size = max(
                    count_new_tokens(full_slices(self.batch, u, self.limits.layout)) for u in units
                )
            cut = min(window[1:], key=lambda n: (overlaps[n - 1], abs(2 * n - window.start - window.stop)))
            # The cache must not grow with the batch, so cut a large window where its episodes share least.
            if size > max(max_size, MAX_CACHED_PER_OVERLAP * overlaps[cut - 1]):
                windows += [range(cut, window.stop), range(window.start, cut)]
            elif saved > FORWARD_COST * size + overhead and self._is_worth_sharing(remaining):
                self.split_row(repeated)
        return len(self.microbatches) > num_cached

    def split_row(self, row: list[SequenceSlice], cache_last: bool = True) -> Microbatch:
        """Cut packed sequences into microbatches that fit the token budget, and return the last microbatch.

        Each caches its keys and values, so that the microbatches after it can attend to them. With
        `cache_last=False` the last microbatch caches nothing, and the caller can compute a loss after it.
        """
        ends = self._find_cuts(row)
        microbatches = [Microbatch(self.batch, self.limits.layout, []) for _ in ends]
        # Sequences that read the same cached microbatches share one tuple, as there can be thousands.
        extended: dict[tuple[int, int], tuple[Microbatch, ...]] = {}
        for part, spans in zip(row, _spans_by_chunk(row, ends)):
            prefixes = part.prefixes
            for index, span in spans.items():
                new_start = min(max(part.new_start, span.start), span.stop)
                piece = SequenceSlice(part.seq_id, span.start, new_start, span.stop, prefixes)
                microbatches[index].slices.append(piece)
                if cache_last or index < len(ends) - 1:
                    key = id(prefixes), index
                    if key not in extended:
                        extended[key] = (*prefixes, microbatches[index])
                    prefixes = extended[key]
                    self._cached[part.seq_id] = span.stop, prefixes
        self.microbatches += microbatches if cache_last else microbatches[:-1]
        return microbatches[-1]

    def cache_outputs(self, microbatch: Microbatch) -> None:
        """Plan to cache a microbatch's per-token outputs, such as log-probs, for a later microbatch's loss.

        For example, if a preference pair does not fit in one microbatch, one reply runs first, and its
        log-probs are kept until the other reply has run.
        """
        self.microbatches.append(microbatch)
        for part in microbatch.slices:
            self._cached[part.seq_id] = part.stop, (microbatch,)

    def _find_cuts(self, row: list[SequenceSlice]) -> list[int]:
        """Return the offsets in a packed row at which its microbatches end.

        Every microbatch but the first is full, unless that would cut an image that must stay whole. Such an
        image moves to the microbatch before, and has one to itself if it exceeds the token budget.
        """
        budget, end = self.limits.max_tokens, count_new_tokens(row)
        assert budget
        if not self.limits.whole_images:
            return list(range(end, 0, -budget))[::-1]
        ends, offsets = [], list(accumulate((part.stop - part.new_start for part in row), initial=0))
        while end > 0:
            ends.append(end)
            cut = max(0, end - budget)
            index = bisect_right(offsets, cut) - 1
            shift = offsets[index] - row[index].new_start  # from the sequence's positions to the row's
            image = self._uncut_span(row[index].seq_id, cut - shift)
            end = shift + (image.stop if shift + image.stop < end else image.start)
        return ends[::-1]

    def _uncut_span(self, seq_id: int, cut: int) -> range:
        """Return the image that forbids cutting a sequence before its token `cut`, or an empty span there."""
        tokens = self.batch.sequences[seq_id].tokens
        if self.limits.whole_images and is_inside_image(tokens, cut):
            return next(run for run in image_runs(tokens) if cut in run)
        return range(cut, cut)

    def _overhead(self, in_lockstep: bool) -> int:
        """Return the fixed cost of caching a prefix, in tokens. Out of lockstep, other ranks wait for it."""
        return self.limits.prefix_overhead if in_lockstep else (self.limits.max_tokens or 0) // 2

    def _count_passes(self, fork: _Fork, start: int) -> int:
        """Estimate how many microbatches would each compute a shared prefix, if none reused another's result.

        The prefix is the tokens `start:fork.depth`, where `fork` is the point at which its sequences diverge.
        """
        prefix_length = fork.depth - start
        room = max(1, (self.limits.max_tokens or 0) - prefix_length)
        return min(fork.num_units, math.ceil((fork.num_tokens - prefix_length) / room))

    def _is_worth_sharing(self, slices: list[SequenceSlice]) -> bool:
        """Return whether sharing these sequences' prefixes saves more than it costs.

        The cost is that GPU attention must copy keys and values. Sequences that already read a cached prefix
        pay that anyway.
        """
        return bool(slices[0].prefixes) or self.limits.sharing_gain(slices) >= 0


def _find_main_path(
    slices: list[SequenceSlice],
    units: list[int],
    start: int,
    num_tokens: int,
    budget: int,
    max_first_prefix: float,
) -> list[_Fork]:
    """Walk down a prefix tree along its largest branch, and return the forks (branching points) passed.

    The walk goes on while one branch has most of the tokens, and more than `budget`. It stops at the first
    fork if more than `max_first_prefix` uncached tokens lead to that fork.

    `slices` are two or more complete sequences, sorted by their tokens, and `units[i]` numbers the sample or
    preference pair of sequence i. Their first `start` tokens are cached already, and `num_tokens` remain to
    be computed.
    """
    overlaps = np.array([part.new_start for part in slices])  # with the previous sequence
    cu_new_tokens = np.cumsum([0, *(part.stop - part.new_start for part in slices)])
    unit_indices = np.array(units)
    forks: list[_Fork] = []
    first, last, num_units = 0, len(slices), len(set(units))
    while True:
        depth = int(overlaps[first + 1 : last].min())
        cuts = np.array([first, *(first + 1 + np.flatnonzero(overlaps[first + 1 : last] == depth)), last])
        sizes = np.diff(cu_new_tokens[cuts]) + overlaps[cuts[:-1]] - depth  # each branch's, below the fork
        branches, main = [range(*ends) for ends in pairwise(cuts.tolist())], int(sizes.argmax())
        first, last = branches[main].start, branches[main].stop
        main_units = int(np.count_nonzero(np.bincount(unit_indices[first:last])))
        main_tokens = int(sizes[main]) + depth - start
        continues = (
            main_units > 1
            and main_tokens > budget
            and sizes[main] > MAIN_BRANCH_FRACTION * sizes.sum()
            and (bool(forks) or depth - start <= max_first_prefix)
        )
        if continues:
            del branches[main]
        forks.append(_Fork(depth, num_tokens, num_units, branches))
        if not continues:
            return forks
        num_tokens, num_units = main_tokens, main_units


def _find_repeated(row: list[SequenceSlice], owners: dict[int, int]) -> list[SequenceSlice]:
    """Cut each of these sorted slices down to the tokens that it shares with a slice of another owner."""
    stops = [part.start for part in row]
    for order in (range(len(row)), range(len(row))[::-1]):
        depth = 0  # of the prefix shared with the nearest slice of another owner on this side
        for previous, index in pairwise(order):
            later = row[max(previous, index)]
            overlap = later.new_start if later.new_start > later.start else 0
            is_same_owner = owners[row[previous].seq_id] == owners[row[index].seq_id]
            depth = min(depth, overlap) if is_same_owner else overlap
            stops[index] = max(stops[index], depth)
    return [
        part._replace(new_start=min(part.new_start, stop), stop=stop)
        for part, stop in zip(row, stops)
        if stop > part.start
    ]


def _spans_by_chunk(row: list[SequenceSlice], ends: list[int]) -> Iterator[dict[int, range]]:
    """Cut packed sequences into chunks, and tell which chunks hold each sequence.

    `ends` are the chunks' end offsets in the packed tokens. For each sequence this yields
    `{chunk index: range of the sequence's tokens in that chunk}`, counted from the start of the sequence.
    """
    offset, spans = 0, dict[int, range]()  # `offset` counts along the row
    for part in row:
        spans = {  # the tokens that this slice shares with the previous one
            index: range(span.start, min(span.stop, part.new_start))
            for index, span in spans.items()
            if part.start <= span.start < part.new_start
        }
        position = part.new_start
        while position < part.stop:
            index = bisect_right(ends, offset)
            count = min(ends[index] - offset, part.stop - position)
            spans[index] = range(spans[index].start if index in spans else position, position + count)
            offset, position = offset + count, position + count
        yield spans
