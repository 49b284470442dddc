"""Balances a batch's sequences over the data-parallel ranks. This is not MoE load balancing.

The ranks should get equal amounts of compute, and sequences with a common prefix should stay on one rank.
"""

import heapq
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from padless.batch import Batch
from padless.layout.microbatch import Microbatch, PlanLimits, SeqIds, full_slices
from padless.layout.trie import PrefixTrie

Units = list[SeqIds]  # each unit is the sequences of one sample or pair, which must stay on one rank

# Sequences that share a prompt are spread over several ranks only while the busiest rank's load is above this
# multiple of the mean. Below it, computing the prompt again costs more than the balance gains.
SPLIT_ABOVE = 1.03
# Ranks swap entire groups of sequences until the busiest rank's load is within this multiple of the mean. A
# swap computes no prompt twice, so only the time spent on planning limits it.
SWAP_ABOVE = 1.001
# Examples are kept on one rank if their common prefix costs more than this fraction of an example's other
# tokens.
MIN_PREFIX_FRACTION = 0.5


class _GroupCost(NamedTuple):
    """The compute cost of a shared prefix, and of each of the `members` that continue it.

    A member is a set of sequences that must stay on one rank. A rank that takes any of the members computes
    the prefix once. Costs are in units of one token's compute.
    """

    prefix: float
    members: list[float]  # without the prefix


def assign_to_ranks(limits: PlanLimits, batch: Batch, units: Units) -> Iterator[list[Units]]:
    """Yield two assignments of samples to ranks: a quick one, and then a better balanced one.

    Each of `units` is the sequence ids of one sample or preference pair. The second assignment takes longer
    to find, and is computed only if the caller asks for it. With a single rank there is only one assignment.
    """
    if limits.ranks == 1:
        yield [units]
        return
    costs = _CostModel(limits, batch)
    # Every rank computes a prefix that all sequences share, so that prefix is no reason to prefer a rank.
    global_prefix = costs.common_prefix(_flatten(units))
    # `groups[g][m]` is a list of samples or preference pairs that must stay on one rank. The members m of one
    # group share a prefix, and go to different ranks only if the balance needs it.
    groups = [[[unit]] for unit in units]
    if limits.layout == "shared_prefix":
        examples: dict[int, Units] = {}
        for unit in units:
            examples.setdefault(batch.groups[batch.seq_rows[unit[0]]], []).append(unit)
        mean_load = costs.total(_flatten(units)) / limits.ranks
        groups = [
            related if len(related) > 1 else [[unit] for unit in related[0]]
            for related in _group_related_examples(costs, list(examples.values()), global_prefix, mean_load)
        ]
    group_costs = []
    for members in groups:
        prefix = costs.common_prefix(_flatten(list(chain(*members)))) if len(members) > 1 else global_prefix
        member_costs = [costs.total(_flatten(member)) - prefix for member in members]
        group_costs.append(_GroupCost(prefix - global_prefix, member_costs))
    for swap_groups in (False, True):
        yield [
            [unit for group, member in assigned for unit in groups[group][member]]
            for assigned in _balance(group_costs, limits.ranks, swap_groups)
        ]


class _CostModel:
    """Estimates the compute cost of sets of a batch's sequences, in units of one token's compute."""

    def __init__(self, limits: PlanLimits, batch: Batch) -> None:
        self.limits, self.batch = limits, batch

    def total(self, seq_ids: SeqIds) -> float:
        """Return the estimated cost of computing these sequences in one microbatch."""
        slices = full_slices(self.batch, seq_ids, self.limits.layout)
        return self.limits.cost(Microbatch(self.batch, self.limits.layout, slices).spans)

    def common_prefix(self, seq_ids: SeqIds) -> float:
        """Return the estimated cost of computing the prefix that all these sequences share."""
        slices = full_slices(self.batch, seq_ids, self.limits.layout)
        return self.limits.cost([(0, min((part.new_start for part in slices[1:]), default=0))])


def _group_related_examples(
    costs: _CostModel, examples: list[Units], global_prefix: float, max_cost: float
) -> list[list[Units]]:
    """Group examples that have a long common prefix, such as questions on one document.

    A group stops growing when its estimated compute cost would exceed `max_cost`.
    """
    order = PrefixTrie.for_batch(costs.batch).order
    groups: list[list[Units]] = []
    first_seq_id, group_cost = 0, 0.0  # of the last group
    for example in sorted(examples, key=lambda units: order[units[0][0]]):
        seq_id = example[0][0]
        prefix = costs.common_prefix([first_seq_id, seq_id]) if groups else global_prefix
        rest = costs.total(_flatten(example)) - prefix
        if prefix - global_prefix > MIN_PREFIX_FRACTION * rest and group_cost + rest <= max_cost:
            groups[-1].append(example)
            group_cost += rest
        else:
            groups.append([example])
            first_seq_id, group_cost = seq_id, 0.0
    return groups


def _flatten(units: Units) -> SeqIds:
    return list(chain.from_iterable(units))


def _balance(groups: list[_GroupCost], world_size: int, swap_groups: bool) -> list[list[tuple[int, int]]]:
    """Distribute groups of sequences with a common prefix over the ranks, so that their loads are even.

    Each group, from the costliest to compute down, goes to the least loaded rank. With `swap_groups`, ranks
    then exchange groups. Last, single members of groups (such as one completion of a prompt) move from the
    most to the least loaded rank while that helps. Returns, for each rank, the `(group index, member)` pairs
    that it got.
    """
    totals = [group.prefix + sum(group.members) for group in groups]
    groups_by_rank: list[list[int]] = [[] for _ in range(world_size)]
    loads = [0.0] * world_size

    lightest = [(0.0, rank) for rank in range(world_size)]
    for group in sorted(range(len(groups)), key=totals.__getitem__, reverse=True):
        rank = lightest[0][1]
        groups_by_rank[rank].append(group)
        loads[rank] += totals[group]
        heapq.heapreplace(lightest, (loads[rank], rank))
    if swap_groups:
        _swap_groups(groups_by_rank, loads, totals)

    assigned = [
        [(group, member) for group in rank_groups for member in range(len(groups[group].members))]
        for rank_groups in groups_by_rank
    ]
    while max(loads) * world_size > SPLIT_ABOVE * sum(loads):
        heavy, light = loads.index(max(loads)), loads.index(min(loads))
        on_heavy = Counter(group for group, _ in assigned[heavy])
        on_light = {group for group, _ in assigned[light]}
        moves = []
        for group, member in assigned[heavy]:
            prefix, cost = groups[group].prefix, groups[group].members[member]
            heavy_load = loads[heavy] - cost - (prefix if on_heavy[group] == 1 else 0)
            light_load = loads[light] + cost + (0 if group in on_light else prefix)
            moves.append((max(heavy_load, light_load), heavy_load, light_load, (group, member)))
        peak, heavy_load, light_load, moved = min(moves)
        if peak >= loads[heavy]:
            break
        assigned[heavy].remove(moved)
        assigned[light].append(moved)
        loads[heavy], loads[light] = heavy_load, light_load
    return [sorted(members) for members in assigned]


def _swap_groups(groups_by_rank: list[list[int]], loads: list[float], totals: list[float]) -> None:
    """Even out the ranks' compute costs, by swapping groups of sequences between the busiest rank and others.

    `loads[r]` is the cost of rank r, and `groups_by_rank[r]` lists that rank's groups. Both are changed in
    place. `totals[g]` is the cost of group g.
    """
    group_cost, target = totals.__getitem__, SWAP_ABOVE * sum(loads) / len(loads)
    for groups in groups_by_rank:
        groups.sort(key=group_cost)
    for _ in range(4 * len(loads)):  # further swaps gain next to nothing
        *others, heavy = sorted(range(len(loads)), key=loads.__getitem__)
        if loads[heavy] <= target:
            return
        for light in others:
            half = (loads[heavy] - loads[light]) / 2  # a swap that moves this much makes the two equal
            swaps = []
            for given in groups_by_rank[heavy]:
                index = bisect_left(groups_by_rank[light], totals[given] - half, key=group_cost)
                for taken in groups_by_rank[light][max(0, index - 1) : index + 1]:
                    swaps.append((abs(totals[given] - totals[taken] - half), given, taken))
            if swaps and min(swaps)[0] < 0.9 * half:
                break
        else:
            return
        _, given, taken = min(swaps)
        for rank, removed, added in ((heavy, given, taken), (light, taken, given)):
            groups_by_rank[rank].remove(removed)
            insort(groups_by_rank[rank], added, key=group_cost)
            loads[rank] += totals[added] - totals[removed]
