"""Gives all ranks equal work in each pass. Under FSDP a pass lasts as long as its fullest rank."""

from collections.abc import Iterable
from itertools import zip_longest

from padless.layout.limits import FORWARD_COST, PlanLimits
from padless.layout.microbatch import DENSE_LAYOUTS, SeqIds
from padless.layout.packing import Packer
from padless.layout.passes import Pass, training_passes
from padless.layout.splitting import UnitSplitter

PASS_COST = 400  # in tokens: the gathers and reductions of a pass under FSDP that no compute hides


def is_levelled(limits: PlanLimits) -> bool:
    """A fixed size or order is the user's choice, and padded rows are grouped by length instead."""
    return limits.ranks > 1 and limits.sort and not limits.size and limits.layout not in DENSE_LAYOUTS


def level(limits: PlanLimits, fillings: list[Packer]) -> list[list[Pass]]:
    """Each rank's microbatches, regrouped into the fewest level passes that fit the budget."""
    greedy = [filling.passes(filling.microbatches) for filling in fillings]
    if all(len(filling.microbatches) < 2 for filling in fillings):
        return greedy
    ranks = [_Rank(limits, filling) for filling in fillings]
    # A turn is one backward pass of all ranks together.
    turns = max(len(rank.pinned_costs) + rank.splitting.fewest for rank in ranks)
    while turns <= max(map(len, greedy)) + 1:  # more passes would cost more than levelling saves
        # The cost of each turn's fullest rank so far. Up to that, the other ranks' work takes no time.
        heights = _highest([[0.0] * turns, *(rank.pinned_costs for rank in ranks)])
        splits = {}
        for rank in sorted(ranks, key=lambda rank: -rank.peak(turns)):  # the least free choose first
            splits[rank] = rank.split(heights)
            heights = _highest([heights, rank.pinned_costs + [cost for cost, _ in splits[rank]]])
            if len(heights) > turns:  # this rank needs more, so all start again with that many
                turns = len(heights)
                break
        else:
            return [rank.passes([numbers for _, numbers in splits[rank]]) for rank in ranks]
    return greedy


def is_better(limits: PlanLimits, passes: list[list[Pass]], than: list[list[Pass]]) -> bool:
    """Whether an update with these passes for each rank is faster, and keeps no more in memory."""
    return _duration(limits, passes) < _duration(limits, than) and _most_held(passes) <= _most_held(than)


def _duration(limits: PlanLimits, passes: list[list[Pass]]) -> float:
    """In tokens, with every rank waiting for the slowest in each pass."""
    duration = 0.0
    for together in zip(*passes):
        slowest = max(limits.cost(each.microbatch.spans) for each in together)
        duration += PASS_COST + slowest * (1 if together[0].backward else FORWARD_COST)
    return duration


def _most_held(passes: list[list[Pass]]) -> int:
    """The most tokens whose keys and values any rank keeps from one pass for a later one."""
    most = 0
    for own in passes:
        held = 0
        for microbatch, backward, _ in own:
            if microbatch.is_prefix:
                held += -microbatch.num_tokens if backward else microbatch.num_tokens
                most = max(most, held)
    return most


class _Rank:
    """One rank's work. The microbatches that cannot be regrouped run first, and the rest is split anew."""

    def __init__(self, limits: PlanLimits, filling: Packer) -> None:
        assert limits.max_tokens
        self.filling = filling
        self.pinned, units = filling.pinned_and_loose()
        self.splitting = UnitSplitter(units, limits.max_tokens)
        # A prefix that the loose sequences read runs backward after them all.
        last = filling.holding.earlier(units[0].numbers[0]) if units else ()
        self.pinned_costs = [
            limits.cost(each.microbatch.spans)
            for each in training_passes(filling.passes(self.pinned))
            if each.backward and each.microbatch not in last
        ]

    def peak(self, turns: int) -> float:
        """The least that its fullest regrouped microbatch can cost, with this many backward passes."""
        count = max(1, turns - len(self.pinned_costs))
        return max(
            [self.splitting.cost_in(count) / count, *(unit.size.cost for unit in self.splitting.units)]
        )

    def split(self, heights: list[float]) -> list[tuple[int, SeqIds]]:
        """A microbatch for each turn after the pinned ones, raising the lowest turns first if it must."""
        heights = heights[len(self.pinned_costs) :]
        left, count = float(self.splitting.cost_in(len(heights))), len(heights)
        for height in sorted(heights, reverse=True)[:-1]:
            if height * count > left:
                left, count = left - height, count - 1
        floor = max(1.0, left / max(1, count))
        microbatches = self.splitting.split([max(height, floor) for height in heights])
        # Sizes are met only roughly, so the largest goes to the longest turn, and so on.
        turns = sorted(
            range(len(microbatches)), key=lambda turn: -heights[turn] if turn < len(heights) else 0
        )
        return [each for _, each in sorted(zip(turns, sorted(microbatches, reverse=True)))]

    def passes(self, split: list[SeqIds]) -> list[Pass]:
        return self.filling.passes(self.pinned + [self.filling.finished(numbers) for numbers in split])


def _highest(costs: Iterable[list[float]]) -> list[float]:
    return list(map(max, zip_longest(*costs, fillvalue=0.0)))
