"""Spreading work over ranks."""

import heapq
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from padless.batch import Batch
from padless.layout.limits import PlanLimits
from padless.layout.microbatch import Microbatch, SeqIds, full_slices
from padless.layout.trie import PrefixTrie

# Past this, splitting more groups costs more in repeated prompts than it wins.
GOOD_ENOUGH = 1.03
# Swapping whole groups repeats nothing, so it goes on until only planning time is left to win.
LEVEL = 1.001


class Group(NamedTuple):
    """Units that share a stem. A rank pays for the stem once if it holds any of them."""

    stem: float
    units: list[float]


def balance(groups: list[Group], ranks: int, finely: bool) -> list[list[tuple[int, int]]]:
    """For each rank, its (group, unit) pairs. Groups stay whole unless splitting one helps.

    With `finely`, ranks also swap groups to even out their loads.
    """
    totals = [group.stem + sum(group.units) for group in groups]
    whole: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0.0] * ranks

    lightest = [(0.0, rank) for rank in range(ranks)]
    for number in sorted(range(len(groups)), key=totals.__getitem__, reverse=True):
        rank = lightest[0][1]
        whole[rank].append(number)
        loads[rank] += totals[number]
        heapq.heapreplace(lightest, (loads[rank], rank))
    if finely:
        _swap_groups(whole, loads, totals)

    held = [[(number, unit) for number in own for unit in range(len(groups[number].units))] for own in whole]
    while max(loads) * ranks > GOOD_ENOUGH * sum(loads):
        heavy, light = loads.index(max(loads)), loads.index(min(loads))
        on_heavy = Counter(number for number, _ in held[heavy])
        on_light = {number for number, _ in held[light]}
        moves = []
        for number, unit in held[heavy]:
            stem, cost = groups[number].stem, groups[number].units[unit]
            left = loads[heavy] - cost - (stem if on_heavy[number] == 1 else 0)
            taken = loads[light] + cost + (0 if number in on_light else stem)
            moves.append((max(left, taken), left, taken, (number, unit)))
        peak, left, taken, moved = min(moves)
        if peak >= loads[heavy]:
            break
        held[heavy].remove(moved)
        held[light].append(moved)
        loads[heavy], loads[light] = left, taken
    return [sorted(units) for units in held]


def _swap_groups(held: list[list[int]], loads: list[float], totals: list[float]) -> None:
    """In place: the heaviest rank swaps a group for a smaller one, with the lightest rank that has one."""
    price, enough = totals.__getitem__, LEVEL * sum(loads) / len(loads)
    for own in held:
        own.sort(key=price)
    for _ in range(4 * len(loads)):  # later swaps win next to nothing
        *others, heavy = sorted(range(len(loads)), key=loads.__getitem__)
        if loads[heavy] <= enough:
            return
        for light in others:
            half = (loads[heavy] - loads[light]) / 2  # the difference that would make the two equal
            swaps = [
                (abs(totals[given] - totals[taken] - half), given, taken)
                for given in held[heavy]
                for place in [bisect_left(held[light], totals[given] - half, key=price)]
                for taken in held[light][max(0, place - 1) : place + 1]
            ]
            if swaps and min(swaps)[0] < 0.9 * half:
                break
        else:
            return
        _, given, taken = min(swaps)
        for rank, out, into in ((heavy, given, taken), (light, taken, given)):
            held[rank].remove(out)
            insort(held[rank], into, key=price)
            loads[rank] += totals[into] - totals[out]


# MERGED: Which rank takes each unit: what would rather stay together, and what it costs.

Units = list[SeqIds]
RELATED = 0.5  # a common start of this share of an example's other work is worth keeping on one rank


def spreads(limits: PlanLimits, batch: Batch, units: Units) -> Iterator[list[Units]]:
    """Each rank's units: first roughly balanced, and then, if asked again, finely."""
    if limits.ranks == 1:
        yield [units]
        return
    prices = _Prices(limits, batch)
    # Every rank computes a start that all sequences share, so it is no reason to prefer one.
    everywhere = prices.stem(_numbers(units))
    # Groups prefer to stay together. Their members, each of one or more units, must.
    groups = [[[unit]] for unit in units]
    if limits.layout == "shared_prefix":
        examples: dict[int, Units] = {}
        for unit in units:
            examples.setdefault(batch.groups[batch.seq_rows[unit[0]]], []).append(unit)
        share = prices.of(_numbers(units)) / limits.ranks
        groups = [
            related if len(related) > 1 else [[unit] for unit in related[0]]
            for related in _related(prices, list(examples.values()), everywhere, share)
        ]
    priced = []
    for members in groups:
        stem = prices.stem(_numbers(list(chain(*members)))) if len(members) > 1 else everywhere
        priced.append(Group(stem - everywhere, [prices.of(_numbers(member)) - stem for member in members]))
    for finely in (False, True):
        yield [
            [unit for group, member in held for unit in groups[group][member]]
            for held in balance(priced, limits.ranks, finely)
        ]


class _Prices:
    def __init__(self, limits: PlanLimits, batch: Batch) -> None:
        self.limits, self.batch = limits, batch

    def of(self, numbers: SeqIds) -> float:
        layout = self.limits.layout
        return self.limits.cost(
            Microbatch(self.batch, layout, full_slices(self.batch, numbers, layout)).spans
        )

    def stem(self, numbers: SeqIds) -> float:
        """Of the start that they all share."""
        parts = full_slices(self.batch, numbers, self.limits.layout)
        return self.limits.cost([(0, min((part.new_start for part in parts[1:]), default=0))])


def _related(prices: _Prices, examples: list[Units], everywhere: float, share: float) -> list[list[Units]]:
    """Runs of examples with a long common start, such as questions on one document, up to a rank's share."""
    place = PrefixTrie.for_batch(prices.batch).place
    runs: list[list[Units]] = []
    total = 0.0
    for example in sorted(examples, key=lambda units: place[units[0][0]]):
        stem = prices.stem([runs[-1][0][0][0], example[0][0]]) if runs else everywhere
        own = prices.of(_numbers(example)) - stem
        if stem - everywhere > RELATED * own and total + own <= share:
            runs[-1].append(example)
            total += own
        else:
            runs.append([example])
            total = 0.0
    return runs


def _numbers(units: Units) -> SeqIds:
    return list(chain.from_iterable(units))
