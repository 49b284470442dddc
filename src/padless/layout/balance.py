"""Spreading work over ranks."""

import heapq
from collections import Counter
from typing import NamedTuple

# Past this, splitting more groups costs more in repeated prompts than it wins.
GOOD_ENOUGH = 1.03


class Group(NamedTuple):
    """Units that share a stem. A rank pays for the stem once if it holds any of them."""

    stem: float
    units: list[float]


def balance(groups: list[Group], ranks: int) -> list[list[tuple[int, int]]]:
    """For each rank, its (group, unit) pairs. Groups stay whole unless splitting one helps."""
    totals = [group.stem + sum(group.units) for group in groups]
    held: list[list[tuple[int, int]]] = [[] for _ in range(ranks)]
    loads = [0.0] * ranks

    lightest = [(0.0, rank) for rank in range(ranks)]
    for number in sorted(range(len(groups)), key=totals.__getitem__, reverse=True):
        rank = lightest[0][1]
        held[rank] += [(number, unit) for unit in range(len(groups[number].units))]
        loads[rank] += totals[number]
        heapq.heapreplace(lightest, (loads[rank], rank))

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
