"""Regroups each rank's microbatches so that the microbatches which ranks run at the same time cost the same.

Under FSDP all ranks run each forward and backward pass together, and wait for the slowest. So it is not
enough that the ranks' total compute costs over an update are equal.
"""

from collections.abc import Iterable
from itertools import zip_longest

from padless.layout.microbatch import DENSE_LAYOUTS, PlanLimits, SeqIds
from padless.layout.packing import Packer
from padless.layout.schedule import Pass, schedule_training
from padless.layout.split_by_cost import UnitSplitter

PASS_COST = 400  # in tokens: the all-gathers and reductions of a pass under FSDP that no compute hides


def can_balance_passes(limits: PlanLimits) -> bool:
    """Return whether microbatches may be regrouped so that ranks do not wait for each other.

    They may not if the user fixed the number of sequences in a microbatch or their order. Nor may they if
    sequences are padded, since they are then grouped by length.
    """
    return limits.ranks > 1 and limits.sort and not limits.size and limits.layout not in DENSE_LAYOUTS


def balance_passes(limits: PlanLimits, packers: list[Packer]) -> list[list[Pass]]:
    """Regroup each rank's microbatches so that the i-th microbatch takes about as long on every rank.

    It uses as few microbatches as the token budget allows, and returns each rank's forward passes.
    """
    greedy = [packer.schedule(packer.microbatches) for packer in packers]
    if all(len(packer.microbatches) < 2 for packer in packers):
        return greedy
    ranks = [_RankWork(limits, packer) for packer in packers]
    num_passes = max(len(rank.pinned_costs) + rank.splitter.min_microbatches for rank in ranks)
    while num_passes <= max(map(len, greedy)) + 1:  # more passes would cost more than balancing saves
        # The busiest rank's cost in each pass so far. Another rank's work up to that cost adds no time.
        peak_costs = _elementwise_max([[0.0] * num_passes, *(rank.pinned_costs for rank in ranks)])
        splits = {}
        # Ranks whose largest microbatch must be the costliest go first, as they set the peaks.
        for rank in sorted(ranks, key=lambda rank: -rank.min_peak(num_passes)):
            splits[rank] = rank.split(peak_costs)
            peak_costs = _elementwise_max(
                [peak_costs, rank.pinned_costs + [cost for cost, _ in splits[rank]]]
            )
            if len(peak_costs) > num_passes:  # this rank needs more passes, so start again with that many
                num_passes = len(peak_costs)
                break
        else:
            return [rank.schedule([seq_ids for _, seq_ids in splits[rank]]) for rank in ranks]
    return greedy


def is_better(limits: PlanLimits, by_rank: list[list[Pass]], than: list[list[Pass]]) -> bool:
    """Return whether one plan of an update is faster than another, and caches no more tokens at once.

    `by_rank` is the new plan and `than` the old one. Each lists every rank's calls of the model, in order. A
    token is cached while its keys and values are kept for later microbatches.
    """
    is_faster = _estimate_duration(limits, by_rank) < _estimate_duration(limits, than)
    return is_faster and _peak_cached_tokens(by_rank) <= _peak_cached_tokens(than)


def _estimate_duration(limits: PlanLimits, by_rank: list[list[Pass]]) -> float:
    """Estimate an update's duration, in units of one token's compute, if ranks wait after each microbatch."""
    duration = 0.0
    for concurrent in zip(*by_rank):
        duration += PASS_COST + max(pass_.cost(limits) for pass_ in concurrent)
    return duration


def _peak_cached_tokens(by_rank: list[list[Pass]]) -> int:
    """Return the most tokens whose keys and values any rank keeps for later microbatches at one time."""
    peak = 0
    for passes in by_rank:
        cached = 0
        for microbatch, backward, _ in passes:
            if microbatch.is_prefix:
                cached += -microbatch.num_tokens if backward else microbatch.num_tokens
                peak = max(peak, cached)
    return peak


class _RankWork:
    """One rank's share of a batch: microbatches that must stay unchanged, and sequences to regroup.

    The unchanged (`pinned`) microbatches run first.
    """

    def __init__(self, limits: PlanLimits, packer: Packer) -> None:
        assert limits.max_tokens
        self.packer = packer
        self.pinned, units = packer.partition_movable()
        self.splitter = UnitSplitter(units, limits.max_tokens)
        # A cached prefix that the regrouped microbatches read runs backward after them, so it is not counted
        # among the passes of the unchanged (pinned) microbatches.
        trailing = packer.prefix_planner.prefixes(units[0].seq_ids[0]) if units else ()
        self.pinned_costs = [
            pass_.cost(limits)
            for pass_ in schedule_training(packer.schedule(self.pinned))
            if pass_.backward and pass_.microbatch not in trailing
        ]

    def min_peak(self, num_passes: int) -> float:
        """Return a lower bound on the compute cost of this rank's costliest microbatch after regrouping.

        `num_passes` is the number of microbatches that the rank runs in all, including the unchanged ones.
        """
        count = max(1, num_passes - len(self.pinned_costs))
        return max(
            [self.splitter.total_cost(count) / count, *(unit.size.cost for unit in self.splitter.units)]
        )

    def split(self, peak_costs: list[float]) -> list[tuple[int, SeqIds]]:
        """Regroup this rank's sequences, and return the compute cost and sequence ids of each new microbatch.

        All ranks run their i-th microbatch at the same time, and `peak_costs[i]` is the largest cost of any
        rank's i-th microbatch so far. Filling this rank's i-th microbatch up to that cost adds no time. Any
        further sequences go to the microbatches with the lowest `peak_costs`.
        """
        peak_costs = peak_costs[len(self.pinned_costs) :]
        remaining, count = float(self.splitter.total_cost(len(peak_costs))), len(peak_costs)
        for peak_cost in sorted(peak_costs, reverse=True)[:-1]:
            if peak_cost * count > remaining:
                remaining, count = remaining - peak_cost, count - 1
        floor = max(1.0, remaining / max(1, count))
        microbatches = self.splitter.split([max(peak_cost, floor) for peak_cost in peak_costs])
        # Target costs are met only roughly, so give the largest microbatch to the costliest pass, and so on.
        order = sorted(
            range(len(microbatches)), key=lambda index: -peak_costs[index] if index < len(peak_costs) else 0
        )
        return [microbatch for _, microbatch in sorted(zip(order, sorted(microbatches, reverse=True)))]

    def schedule(self, regrouped: list[SeqIds]) -> list[Pass]:
        microbatches = [self.packer.build_microbatch(seq_ids) for seq_ids in regrouped]
        return self.packer.schedule(self.pinned + microbatches)


def _elementwise_max(costs: Iterable[list[float]]) -> list[float]:
    return list(map(max, zip_longest(*costs, fillvalue=0.0)))
