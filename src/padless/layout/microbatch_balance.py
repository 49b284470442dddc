"""Regroups each rank's microbatches so that all ranks have equal work in every pass.

Under FSDP a pass lasts as long as its slowest rank, so equal totals are not enough. A *turn* is one backward
pass of all ranks together, and its *height* is the cost of its slowest rank.
"""

from collections.abc import Iterable
from itertools import zip_longest

from padless.layout.microbatch import DENSE_LAYOUTS, PlanLimits, SeqIds
from padless.layout.packing import Packer
from padless.layout.schedule import Pass, schedule_training
from padless.layout.split_by_cost import UnitSplitter

PASS_COST = 400  # in tokens: the all-gathers and reductions of a pass under FSDP that no compute hides


def can_balance_passes(limits: PlanLimits) -> bool:
    """Return whether microbatches may be regrouped to even out the passes of several ranks.

    A fixed size or order is the user's choice, and padded rows are grouped by length instead.
    """
    return limits.ranks > 1 and limits.sort and not limits.size and limits.layout not in DENSE_LAYOUTS


def balance_passes(limits: PlanLimits, packers: list[Packer]) -> list[list[Pass]]:
    """Return each rank's forward passes, regrouped into the fewest balanced turns that fit the budget."""
    greedy = [packer.schedule(packer.microbatches) for packer in packers]
    if all(len(packer.microbatches) < 2 for packer in packers):
        return greedy
    ranks = [_RankWork(limits, packer) for packer in packers]
    turns = max(len(rank.pinned_costs) + rank.splitter.min_microbatches for rank in ranks)
    while turns <= max(map(len, greedy)) + 1:  # more passes would cost more than balancing saves
        # Work that stays below a turn's height so far adds no time.
        heights = _elementwise_max([[0.0] * turns, *(rank.pinned_costs for rank in ranks)])
        splits = {}
        for rank in sorted(ranks, key=lambda rank: -rank.min_peak(turns)):  # the most constrained go first
            splits[rank] = rank.split(heights)
            heights = _elementwise_max([heights, rank.pinned_costs + [cost for cost, _ in splits[rank]]])
            if len(heights) > turns:  # this rank needs more turns, so all ranks start again with that many
                turns = len(heights)
                break
        else:
            return [rank.schedule([seq_ids for _, seq_ids in splits[rank]]) for rank in ranks]
    return greedy


def is_better(limits: PlanLimits, by_rank: list[list[Pass]], than: list[list[Pass]]) -> bool:
    """Return whether an update with these passes is faster than with the others, and caches no more."""
    is_faster = _estimate_duration(limits, by_rank) < _estimate_duration(limits, than)
    return is_faster and _peak_cached_tokens(by_rank) <= _peak_cached_tokens(than)


def _estimate_duration(limits: PlanLimits, by_rank: list[list[Pass]]) -> float:
    """Estimate an update's duration in tokens, with every rank waiting for the slowest in each pass."""
    duration = 0.0
    for concurrent in zip(*by_rank):
        duration += PASS_COST + max(pass_.cost(limits) for pass_ in concurrent)
    return duration


def _peak_cached_tokens(by_rank: list[list[Pass]]) -> int:
    """Return the most tokens that any rank has in its prefix cache at one time."""
    peak = 0
    for passes in by_rank:
        cached = 0
        for microbatch, backward, _ in passes:
            if microbatch.is_prefix:
                cached += -microbatch.num_tokens if backward else microbatch.num_tokens
                peak = max(peak, cached)
    return peak


class _RankWork:
    """One rank's work: pinned microbatches, which run first and unchanged, and units to be regrouped."""

    def __init__(self, limits: PlanLimits, packer: Packer) -> None:
        assert limits.max_tokens
        self.packer = packer
        self.pinned, units = packer.partition_movable()
        self.splitter = UnitSplitter(units, limits.max_tokens)
        # A prefix that the movable units read runs backward after all of them, not among the pinned passes.
        trailing = packer.prefix_planner.prefixes(units[0].seq_ids[0]) if units else ()
        self.pinned_costs = [
            pass_.cost(limits)
            for pass_ in schedule_training(packer.schedule(self.pinned))
            if pass_.backward and pass_.microbatch not in trailing
        ]

    def min_peak(self, turns: int) -> float:
        """Return a lower bound on the cost of the rank's largest regrouped microbatch, given the turns."""
        count = max(1, turns - len(self.pinned_costs))
        return max(
            [self.splitter.total_cost(count) / count, *(unit.size.cost for unit in self.splitter.units)]
        )

    def split(self, heights: list[float]) -> list[tuple[int, SeqIds]]:
        """Return the cost and the sequence ids of a microbatch for each turn after the pinned ones.

        If the work does not fit under `heights`, the lowest turns are raised to a common floor.
        """
        heights = heights[len(self.pinned_costs) :]
        remaining, count = float(self.splitter.total_cost(len(heights))), len(heights)
        for height in sorted(heights, reverse=True)[:-1]:
            if height * count > remaining:
                remaining, count = remaining - height, count - 1
        floor = max(1.0, remaining / max(1, count))
        microbatches = self.splitter.split([max(height, floor) for height in heights])
        # Sizes are met only roughly, so the largest microbatch goes to the highest turn, and so on.
        turns = sorted(
            range(len(microbatches)), key=lambda turn: -heights[turn] if turn < len(heights) else 0
        )
        return [microbatch for _, microbatch in sorted(zip(turns, sorted(microbatches, reverse=True)))]

    def schedule(self, regrouped: list[SeqIds]) -> list[Pass]:
        microbatches = [self.packer.build_microbatch(seq_ids) for seq_ids in regrouped]
        return self.packer.schedule(self.pinned + microbatches)


def _elementwise_max(costs: Iterable[list[float]]) -> list[float]:
    return list(map(max, zip_longest(*costs, fillvalue=0.0)))
