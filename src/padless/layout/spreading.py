"""Which rank takes each unit: what would rather stay together, and what it costs."""

from collections.abc import Iterator
from itertools import chain

from padless.batch import Batch
from padless.layout.balance import Group, balance
from padless.layout.limits import Limits
from padless.layout.microbatch import Microbatch, Numbers, whole_parts
from padless.layout.prefixes import Prefixes

Units = list[Numbers]
RELATED = 0.5  # a common start of this share of an example's other work is worth keeping on one rank


def spreads(limits: Limits, batch: Batch, units: Units) -> Iterator[list[Units]]:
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
            examples.setdefault(batch.groups[batch.row_of[unit[0]]], []).append(unit)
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
    def __init__(self, limits: Limits, batch: Batch) -> None:
        self.limits, self.batch = limits, batch

    def of(self, numbers: Numbers) -> float:
        layout = self.limits.layout
        return self.limits.cost(
            Microbatch(self.batch, layout, whole_parts(self.batch, numbers, layout)).spans
        )

    def stem(self, numbers: Numbers) -> float:
        """Of the start that they all share."""
        parts = whole_parts(self.batch, numbers, self.limits.layout)
        return self.limits.cost([(0, min((part.own for part in parts[1:]), default=0))])


def _related(prices: _Prices, examples: list[Units], everywhere: float, share: float) -> list[list[Units]]:
    """Runs of examples with a long common start, such as questions on one document, up to a rank's share."""
    place = Prefixes.of(prices.batch).place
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


def _numbers(units: Units) -> Numbers:
    return list(chain.from_iterable(units))
